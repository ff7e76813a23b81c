"""`python -m autoreg`."""

import sys

from autoreg.cli.main import as_program

if __name__ == "__main__":
    sys.exit(as_program())
