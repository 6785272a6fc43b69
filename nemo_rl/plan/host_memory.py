"""This module estimates the host memory that a run on GPUs needs on its fullest node."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.checkpoint.shard_writer import FILE_BYTES
from nemo_rl.config.base_run import Config
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.side_models import RankState
from nemo_rl.policy.memory_estimate import PersistentBytes

_PROCESS = 2 * GIB  # This allows for a process that has loaded torch and CUDA's libraries.


@dataclass(frozen=True)
class HostBytes:
    """This estimates the bytes of host memory that one node needs, for each use.

    The node needs their sum. They are not all in use at once, but pinned memory is kept for reuse.
    """

    saving: int
    """The workers copy their shards into these bytes in order to save them."""
    cpu_offload: int
    rollouts: int
    """The trainer moves these bytes off its GPUs whenever the engines wake."""
    processes: int
    """This includes any MTP head, which an engine keeps on the host while it sleeps."""

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def host_bytes(
    config: Config,
    states: Sequence[RankState],
    engines: int,
    kept_in_sleep: int,
    room_in_rollouts: int | None,
    async_save: bool,
) -> HostBytes:
    """Estimate the needs of the node that needs most. Any node may also run the controller.

    `states` has that of one rank of each pipeline stage, and each GPU that generates has `engines`.
    If they sleep, the trainer may keep `room_in_rollouts` bytes on a GPU while they are awake.
    Otherwise it is None. An engine moves `kept_in_sleep` bytes to the host from each of its GPUs.
    """

    def of_a_rank(rank_state: RankState) -> tuple[int, int, int]:
        state, on_gpu = rank_state
        moved = 0 if room_in_rollouts is None else _moved_for_rollouts(on_gpu, room_in_rollouts)
        return _copied_in_a_save(config, state, async_save), sum(state) - sum(on_gpu), moved

    by_stage = [*map(of_a_rank, states)]
    devices = config.policy_devices
    workers = defaultdict(list)
    for rank, device in enumerate(devices):
        workers[device.node].append(by_stage[rank * len(states) // len(devices)])
    generating = Counter(device.node for device in config.generation_devices)

    def on_node(node: int) -> HostBytes:
        ranks = workers[node]
        actors = 0 if config.cluster.in_process else len(ranks) + engines * generating[node]
        saving, offloaded, moved = map(sum, zip((0, 0, 0), *ranks, strict=True))
        processes = (1 + actors) * _PROCESS + engines * generating[node] * kept_in_sleep
        return HostBytes(saving, offloaded, moved, processes)

    return max(map(on_node, range(config.cluster.num_nodes)), key=lambda node: node.total)


def _copied_in_a_save(config: Config, state: PersistentBytes, async_save: bool) -> int:
    checkpointing = config.checkpointing
    if not checkpointing.enabled:
        return 0
    # LoRA saves only the weights that it trains, and each of those has a gradient of its own size.
    weights = state.gradients if config.policy.dtensor_cfg.lora_cfg.enabled else state.weights
    optimizer = state.optimizer if checkpointing.save_optimizer else 0
    if async_save:
        return weights + optimizer
    return min(FILE_BYTES, max(weights, optimizer))


def _moved_for_rollouts(state: PersistentBytes, room: int) -> int:
    """Return the bytes that `PolicyWorker.offload` moves until the rest fit into `room`."""
    parts = (state.optimizer, state.reference + state.side_models, state.weights)
    moved = 0
    for part in parts:
        if sum(parts) - moved > room:
            moved += part
    return moved
