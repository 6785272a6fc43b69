"""A worker is a `Trainer` run as an actor. It also sends weights, and offloads to the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from nemo_rl.batch.batch import Batch
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.emulation import choose_gpu, is_emulated
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.kernels.compiling import keep_caches
from nemo_rl.models.heads import Head
from nemo_rl.models.layer_inputs import LayerInputs, LayerRecorder
from nemo_rl.parallel.collectives import GROUP_TIMEOUT
from nemo_rl.policy.backends import describe
from nemo_rl.policy.memory import (
    CpuOffload,
    bytes_to_come,
    cap_memory_fraction,
    leaves_room,
    tokens_that_fit,
)
from nemo_rl.policy.runner import ModelRunner
from nemo_rl.policy.tracing import Trace
from nemo_rl.policy.trainer import SideModel, Trainer
from nemo_rl.sampling import Sampling
from nemo_rl.weight_sync.exchange import Exchange
from nemo_rl.weight_sync.manifest import Holdings
from nemo_rl.weight_sync.sender import Sender, SenderConfig, holdings_of


@dataclass(frozen=True)
class RankInfo:
    """This tells a worker its place in the process group, and which device it has."""

    rendezvous: str
    """This is the URL at which the ranks find each other."""
    rank: int
    world_size: int
    device: torch.device
    engine_memory_fraction: float = 0
    """This fraction of the GPU's memory is reserved for colocated engines that never sleep."""


class PolicyWorker(Trainer):
    """One worker runs on each training device. The controller calls them all through `Policy`.

    The worker joins the world process group, whose ranks hold its models between them.
    """

    def __init__(
        self,
        rank_info: RankInfo,
        config: PolicyConfig,
        base_model: HfCheckpoint,
        frozen_models: Sequence[str],
        side_models: Mapping[str, SideModel],
        heads: Mapping[str, Head],
    ) -> None:
        device = rank_info.device
        if device.type == "cuda":
            device = choose_gpu(device.index)
            torch.cuda.set_device(device)
            keep_caches()
        if rank_info.engine_memory_fraction or is_emulated():
            cap_memory_fraction(rank_info.engine_memory_fraction, rank_info.world_size, device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            rank_info.rendezvous,
            GROUP_TIMEOUT,
            rank_info.world_size,
            rank_info.rank,
        )
        super().__init__(
            config, base_model, device, frozen_models, dist.group.WORLD, side_models, heads
        )
        self._cpu_offload = CpuOffload()
        self._trace: Trace | None = None

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def min_shared_prefix(self, model: str) -> int | None:
        """Return the fewest leading tokens that samples share, or None if they share none."""
        return self.runner(model).model.min_shared_prefix

    def kernels(self) -> str:
        """Describe the kernels that the policy runs, for the log."""
        return describe(self.config, self.policy.model, self.device)

    def tokens_that_fit(self, model: str) -> int:
        """Estimate how many tokens of the named model's micro-batch this GPU has room for."""
        runner = self.runner(model)
        others = {self.runner(name) for name in self.runners} - {runner}
        reserved = sum(bytes_to_come(it.model, it.config) for it in others if it.optimizer)
        return tokens_that_fit(runner.model, runner.config, self.device, reserved)

    def layer_inputs(self, sample: Batch) -> LayerInputs:
        """Run the policy on one sample, uncompiled, and return the inputs of this stage's layers.

        Every rank must call this. Only a stage's first rank returns any.
        """
        model = self.policy.model
        mesh = model.mesh
        slices = mesh.cp_tp if mesh.layout.sequence_parallel else mesh.cp
        tokens = len(sample.tokens) - 1
        recorder = LayerRecorder(model.model, model.costs.width, tokens, slices.all_gather)
        with torch.compiler.set_stance("force_eager"):
            self.logprobs([sample], Sampling())
        recorded = recorder.finish()
        return {} if mesh.stage.rank else recorded

    def close(self) -> None:
        """Leave the process group, so that another run can start in this process."""
        if self._trace:
            self._trace.stop()
        self._host_copies.clear()
        dist.destroy_process_group()

    def holdings(self) -> Holdings:
        """Describe this worker's shards of the policy, from which the weight sync is planned."""
        return holdings_of(self.policy.model, getattr(torch, self.config.precision))

    def connect(self, sender_config: SenderConfig) -> None:
        """Take this worker's part in the plan of the weight sync, and connect to the others."""
        self._sender = Sender(sender_config, self.policy.model, self.device)

    def send_weights(self, with_frozen: bool) -> None:
        """Run one weight sync. Every worker and every engine must be called at the same time."""
        self._sender.send(with_frozen)

    def exchange(self) -> Exchange:
        """Return the source from which an engine in this same process can take the weights."""
        return self._sender.exchange

    def offload(self, fraction: float, keep_weights: bool) -> bool:
        """Move state to the host until `fraction` of the GPU is free. Return whether any moved.

        torch's cached memory is released first. Then three things are moved in this order, each one
        whole and only if too little is still free: the optimizer's state, the frozen models, and
        the trained models' weights. With `keep_weights`, the policy's weights stay on the GPU. It
        is no error if too little is free in the end.

        `leaves_room` judges what is enough, and adds a margin for a weight sync to `fraction`.
        """
        moments, frozen, weights = [], [], []
        for runner in self.runners.values():
            if not isinstance(runner, ModelRunner):
                continue  # It has no weights of its own.
            if runner.optimizer is None:
                frozen += list(runner.model.parameters())
                continue
            for state in runner.optimizer.state.values():
                moments += list(state.values())
            if not (keep_weights and runner is self.policy):
                weights += list(runner.model.parameters())
        moved = False
        torch.cuda.empty_cache()
        for values in (moments, frozen, weights):
            if values and not leaves_room(fraction, self.device):
                self._cpu_offload.offload(
                    value for value in values if torch.is_tensor(value) and value.is_cuda
                )
                torch.cuda.empty_cache()
                moved = True
        return moved

    def onload(self) -> None:
        """Bring back to the GPU whatever `offload` moved."""
        self._cpu_offload.restore()

    def start_trace(self) -> None:
        self._trace = Trace(self.device)

    def begin_phase(self, name: str) -> None:
        assert self._trace
        self._trace.begin_phase(name)

    def end_phase(self) -> None:
        assert self._trace
        self._trace.end_phase()

    def finish_trace(self) -> bytes:
        """Stop the trace, and return the contents of its file."""
        assert self._trace
        trace, self._trace = self._trace, None
        trace.stop()
        return trace.export()
