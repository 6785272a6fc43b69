"""`nemo-rl` with a planted fault: `N ARGUMENTS...` lets only the first N weight syncs happen."""

import sys
from itertools import count

from nemo_rl.algorithms.sync import WeightSync
from nemo_rl.cli import main

if __name__ == "__main__":
    allowed, calls, transfer = int(sys.argv[1]), count(), WeightSync.transfer
    WeightSync.transfer = lambda sync: transfer(sync) if next(calls) < allowed else None
    sys.exit(main(sys.argv[2:]))
