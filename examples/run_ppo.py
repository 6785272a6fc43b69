"""This script trains a model with PPO. It is the same as `nemo-rl ppo`.

uv run examples/run_ppo.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["ppo", *sys.argv[1:]]))
