"""The same as `doran eval`."""

from doran_jax.cli import program

if __name__ == "__main__":
    program("eval")
