"""This script trains a reward model on preference pairs. It is the same as `nemo-rl rm`.

uv run examples/run_rm.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["rm", *sys.argv[1:]]))
