"""The same as `doran train`."""

import sys

from doran_jax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
