"""`python -m nemo_rl` runs the `nemo-rl` command."""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main())
