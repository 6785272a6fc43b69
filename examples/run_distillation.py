"""This script distills a teacher into a student. It is the same as `nemo-rl distillation`.

uv run examples/run_distillation.py [--config X.yaml] [key=value ...]
"""

import sys

from nemo_rl.cli import main

if __name__ == "__main__":
    sys.exit(main(["distillation", *sys.argv[1:]]))
