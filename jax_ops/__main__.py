"""`python -m jax_ops` is the `jax-ops` command."""

import sys

from jax_ops._cli import main

if __name__ == "__main__":
    sys.exit(main())
