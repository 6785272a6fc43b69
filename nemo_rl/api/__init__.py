"""This package is for training scripts and notebooks of your own.

`open_run` starts a run's actors, and leaves the loop to you, as examples/own_loop.py shows. The
other functions shard a model under `torchrun`, as examples/torchrun_parallelize.py shows. The
modules of this package are private.
"""

from typing import TYPE_CHECKING, Any

from nemo_rl.api.parallelizer import clip_grad_norm, open_model, save_model
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.parallel.gradients import parameter_groups
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.parallelize import parallelize

if TYPE_CHECKING:
    from nemo_rl.api.groups import Groups
    from nemo_rl.api.opening import open_run
    from nemo_rl.api.run import Run

__all__ = [
    "Groups",
    "Layout",
    "Run",
    "RunStopped",
    "UserError",
    "clip_grad_norm",
    "open_model",
    "open_run",
    "parallelize",
    "parameter_groups",
    "save_model",
]


def __getattr__(name: str) -> Any:
    """Import a run's names only when they are asked for, so that `torchrun` never imports Ray."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nemo_rl.api.groups import Groups
    from nemo_rl.api.opening import open_run
    from nemo_rl.api.run import Run

    return {"Groups": Groups, "Run": Run, "open_run": open_run}[name]
