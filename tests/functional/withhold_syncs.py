"""`nemo-rl` with a planted fault: `N ARGUMENTS...` lets only the first N weight syncs happen."""

import sys
from itertools import count

from nemo_rl.cli import main
from nemo_rl.rollouts.weight_sync import WeightSync


def allow_syncs(allowed):
    calls, transfer = count(), WeightSync.transfer
    WeightSync.transfer = lambda sync: transfer(sync) if next(calls) < allowed else None


if __name__ == "__main__":
    allow_syncs(int(sys.argv[1]))
    sys.exit(main(sys.argv[2:]))
