"""The same as `doran eval`."""

import sys

from doran_jax.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
