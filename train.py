"""The same as `doran train`."""

from doran_jax.cli import program

if __name__ == "__main__":
    program("train")
