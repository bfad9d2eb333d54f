from doran_jax.cli import main

main()
