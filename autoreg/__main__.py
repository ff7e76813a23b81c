"""`python -m autoreg`."""

import sys

from autoreg.jobs.cli import main

if __name__ == "__main__":
    sys.exit(main())
