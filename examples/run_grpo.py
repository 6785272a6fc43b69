"""This script trains with GRPO. It is the same as `nemo-rl grpo`.

uv run examples/run_grpo.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["grpo", *sys.argv[1:]]))
