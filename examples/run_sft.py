"""This script fine-tunes a model on examples. It is the same as `nemo-rl sft`.

uv run examples/run_sft.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
