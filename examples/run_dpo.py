"""This script trains a model on preference pairs. It is the same as `nemo-rl dpo`.

uv run examples/run_dpo.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["dpo", *sys.argv[1:]]))
