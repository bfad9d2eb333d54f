from doran_jax.cli import program

program()
