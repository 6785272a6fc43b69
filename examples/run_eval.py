"""This script scores a model on a config's validation rows. It is the same as `nemo-rl eval`.

uv run examples/run_eval.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
