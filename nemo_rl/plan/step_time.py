"""This module predicts how long an update takes, so that layouts can be compared.

An update is taken to train on `train_global_batch_size` samples of full length, in which every
token carries loss, and whose tokens spread evenly over the experts. A vision tower's arithmetic is
left out. The rates of computation were fitted to passes on one H200. No link has been measured.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nemo_rl.batch.microbatches import Pipeline
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.schedule import idle_time
from nemo_rl.parallel.vocabulary import keeps_logit_gradients
from nemo_rl.plan.attention_time import MATMUL_EFFICIENCY, attention_work
from nemo_rl.plan.gpus import Speeds
from nemo_rl.plan.sizes import ModelSizes
from nemo_rl.policy.launch_cost import FP8_SPEEDUP, launch_slowdown, pipeline_of
from nemo_rl.policy.memory_estimate import itemsize

_GPU = torch.device("cuda")
# These were fitted, as docs/results/performance.md describes. They count the bytes that are moved
# to and from the GPU's memory in a forward and backward pass.
_BYTES_PER_ACTIVATION = 38
_BYTES_PER_STATE = 3  # This is for each token, and each element of a recurrent layer's state.
# These were counted or assumed.
_BYTES_PER_LOGIT = 18
_BYTES_PER_FUSED_LOGIT = 6
_BYTES_PER_LOGIT_CAP = 48  # Three kernels read and write a logit, in each of the two passes.
_BYTES_PER_WEIGHT = 14  # A pass casts a weight, writes its gradient, and widens that to float32.
_BYTES_PER_OPTIMIZED_WEIGHT = 32
_FLOAT32_SLOWDOWN = 15  # Matmuls in float32 do not use the tensor cores.
_HIDDEN_SHARE = 0.8  # At most this share of FSDP's transfers overlaps with computation.
_MASTER = torch.float32.itemsize


class StepTime(NamedTuple):
    """These are the seconds of one update on the busiest stage."""

    compute: float
    transfers: float
    """The GPU waits this long for transfers that do not overlap with computation."""
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


class MicroBatches(NamedTuple):
    """Each data-parallel rank runs `number` micro-batches in an update, of `tokens` on average."""

    number: int
    tokens: float

    @classmethod
    def of(
        cls, policy: PolicyConfig, layout: Layout, ranks: int, budget: int, pipeline: Pipeline
    ) -> "MicroBatches":
        length = policy.max_row_tokens
        data_size = ranks // pipeline.stages // layout.cp_tp_size
        samples = math.ceil(policy.train_global_batch_size / data_size)
        budget = pipeline.budget(budget, samples * length)
        number = math.ceil(samples / max(budget // length, 1))
        return cls(number, samples * length / number)

    def waiting(self, layout: Layout) -> float:
        """Return for how many micro-batches' time a pipeline stage waits, if all are as fast."""
        stages, parts = layout.pipeline_parallel_size, layout.virtual_pipeline_parallel_size
        return idle_time(self.number, stages, parts)


@dataclass(frozen=True)
class StepTimer:
    """This predicts the times of one policy on one cluster, under any layout."""

    policy: PolicyConfig
    sizes: ModelSizes
    speeds: Speeds
    ranks: int
    gpus_per_node: int

    @property
    def linked(self) -> int:
        """This many consecutive ranks share the fast link. Others are reached over the network."""
        return self.speeds.linked_gpus or self.gpus_per_node

    def update(self, layout: Layout, budget: int) -> StepTime:
        """Predict an update whose micro-batches have up to `budget` tokens."""
        pipeline = pipeline_of(self.policy, layout, self.sizes.costs, self.sizes.dimensions.blocks)
        batches = MicroBatches.of(self.policy, layout, self.ranks, budget, pipeline)
        share = self.sizes.busiest_share(layout)
        compute = share * self.compute(layout, batches.tokens)
        weights, held = self._weight_transfers(layout)
        transfers = (
            max(share * weights - compute, (1 - _HIDDEN_SHARE) * share * weights)
            + share * batches.tokens * self._activation_transfers(layout)
            + batches.tokens * self._stage_transfers(layout)
        )
        memory = self.speeds.host if layout.cpu_offload else self.speeds.memory
        trained = 0 if self.sizes.costs.is_frozen else share * held
        return StepTime(
            batches.number * compute + _BYTES_PER_OPTIMIZED_WEIGHT * trained / memory,
            batches.number * transfers,
            batches.waiting(layout) * (compute + transfers),
        )

    def compute(self, layout: Layout, tokens: float) -> float:
        """Predict one rank's seconds for a forward and backward pass through all the blocks.

        The micro-batch has `tokens` tokens, in samples of `layout.max_length`.
        """
        passes = 4 if layout.activation_checkpointing else 3  # A backward pass counts as two.
        blocks = self._blocks(layout, tokens)
        # The host takes about as long to launch a forward pass as a backward pass. So the GPU may
        # wait for it in the forward pass, and still be the slower of the two from the head on.
        launch = self._launch_of_forward()
        waiting = max(launch - blocks / passes, 0)
        return max(blocks + self._head(layout, tokens) + waiting, (passes - 1) * launch)

    def _blocks(self, layout: Layout, tokens: float) -> float:
        """Return the seconds of the blocks' kernels, and of casting all weights and gradients."""
        costs, per_token = self.sizes.costs, self.sizes.per_token
        repeats = 1 if layout.activation_checkpointing else 0
        products = (self._matmuls + repeats) * costs.products_per_token
        if layout.fuses_dispatch and not repeats:  # It always computes the experts again.
            products += per_token.expert_products
        speedup = FP8_SPEEDUP if self.policy.fp8_cfg.is_native else 1
        at_peak = products / speedup / MATMUL_EFFICIENCY

        copies = 1 if layout.sequence_parallel else layout.tensor_parallel_size
        moved = _BYTES_PER_ACTIVATION * (per_token.inside + copies * per_token.between)
        moved += _BYTES_PER_STATE * costs.state_size
        moved_in_all = moved * (3 + repeats) / 3
        for attention, layers in self.sizes.attentions.items():
            work = attention_work(
                attention,
                layout.max_length,
                layout.cp_tp_size,
                1 + repeats,
                self._has_hopper_kernels,
            )
            at_peak += layers * work.products
            moved_in_all += layers * work.moved
        casts = _BYTES_PER_WEIGHT * self.sizes.gathered(layout).total() / self.speeds.memory
        return casts + self._kernels(layout, tokens, at_peak, moved_in_all)

    def _head(self, layout: Layout, tokens: float) -> float:
        costs = self.sizes.costs
        keeps_logits = keeps_logit_gradients(layout, _GPU, self.policy.logprob_chunk_size)
        keeps_logits = keeps_logits and not costs.caps_logits
        products = (self._matmuls if keeps_logits else self._matmuls + 1) * costs.head_size
        is_fused = self._has_hopper_kernels and not costs.caps_logits
        per_logit = _BYTES_PER_FUSED_LOGIT if is_fused else _BYTES_PER_LOGIT
        if costs.caps_logits:
            per_logit += _BYTES_PER_LOGIT_CAP
        moved = per_logit * costs.vocab_size
        return self._kernels(layout, tokens, products / MATMUL_EFFICIENCY, moved)

    def _kernels(self, layout: Layout, tokens: float, products: float, moved: float) -> float:
        """Return a rank's seconds, if a token takes `products` at peak speed and `moved` bytes."""
        if self.policy.precision == "float32":
            products *= _FLOAT32_SLOWDOWN
        per_token = 2 * products / self.speeds.flops + moved / self.speeds.memory
        return tokens / layout.cp_tp_size * per_token

    def _launch_of_forward(self) -> float:
        """Return the seconds that the host takes to launch a forward pass through all blocks."""
        return launch_slowdown(self.policy) * self.speeds.launch / 2 * self.sizes.dimensions.blocks

    @property
    def _matmuls(self) -> int:
        """A backward pass costs two forward passes, or one if the weights need no gradient."""
        return 2 if self.sizes.costs.is_frozen else 3

    @property
    def _has_hopper_kernels(self) -> bool:
        return self.speeds.is_hopper and self.policy.precision != "float32"

    def _weight_transfers(self, layout: Layout) -> tuple[float, float]:
        """Return the seconds of FSDP's transfers in a pass through all blocks, and a rank's shard.

        Each micro-batch gathers the weights twice, and reduces their gradients in float32.
        """
        replicas = layout.dp_replicate_size
        sharing = self.ranks // layout.pipeline_parallel_size // replicas
        gradient = 0 if self.sizes.costs.is_frozen else _MASTER
        seconds = held = 0.0
        for split, elements in self.sizes.gathered(layout).items():
            shards = sharing // split
            per_element = 2 * itemsize(self.policy) + gradient
            seconds += per_element * elements * self._ring(shards, split)
            held += elements / shards
        seconds += 2 * gradient * held * self._ring(replicas, sharing)
        if layout.cpu_offload:
            seconds += (2 * _MASTER + gradient) * held / self.speeds.host
        return seconds, held

    def _activation_transfers(self, layout: Layout) -> float:
        """Return the seconds of TP's, CP's and EP's transfers, for each token of a micro-batch."""
        sizes, costs = self.sizes, self.sizes.costs
        tp, cp = layout.tensor_parallel_size, layout.context_parallel_size
        # An all-reduce sends as much as an all-gather and a reduce-scatter.
        gathers = 2 * sizes.weight_split_modules
        if not layout.sequence_parallel:
            gathers += sizes.token_split_modules
        seconds = gathers * costs.width / cp * self._ring(tp, 1)
        # CP sends queries, outputs, keys and values. It repeats the last two for ranks with none.
        repeated = max(layout.cp_tp_size / sizes.dimensions.kv_heads, 1)
        states = sum(
            it.products_per_pair + repeated * it.keys_and_values for it in costs.attentions
        )
        seconds += states / layout.cp_tp_size * self._all_to_all(cp, tp)
        passes = 3 if layout.activation_checkpointing else 2
        return itemsize(self.policy) * (passes * seconds + self._expert_transfers(layout))

    def _expert_transfers(self, layout: Layout) -> float:
        """Return EP's seconds for each token of a micro-batch, if an element took one byte."""
        ep, top_k = layout.expert_parallel_size, self.sizes.top_k
        there_and_back = 2 * self.sizes.per_token.routed / layout.cp_tp_size
        if not layout.fuses_dispatch:
            passes = 3 if layout.activation_checkpointing else 2
            return passes * there_and_back * self._all_to_all(ep, 1)
        # A token goes once to every other node, and in each to the ranks that have its experts.
        on_node = math.gcd(ep, self.gpus_per_node)
        nodes = ep // on_node
        is_needed = 1 - (1 - 1 / ep) ** top_k
        seconds = nodes * (
            self._ring(nodes, on_node) + (on_node - 1) * is_needed / self.speeds.link
        )
        return 3 * there_and_back / top_k * seconds

    def _stage_transfers(self, layout: Layout) -> float:
        """Return the seconds in which a stage sends one token's hidden states and gradients."""
        if layout.pipeline_parallel_size == 1:
            return 0.0
        slices = layout.cp_tp_size if layout.sequence_parallel else layout.context_parallel_size
        sent = 2 * layout.virtual_pipeline_parallel_size * self.sizes.costs.width / slices
        link = self.speeds.link if self.ranks <= self.linked else self.speeds.network
        return itemsize(self.policy) * sent / link

    def _ring(self, size: int, stride: int) -> float:
        """Return the seconds for each byte that `size` ranks, `stride` apart, gather.

        Those that share the fast link can use all of their network cards for one ring.
        """
        near = max(self.linked // stride, 1)
        speed = self.speeds.link
        if size > near:
            speed = min(speed, near * self.speeds.network)
        return (size - 1) / size / speed

    def _all_to_all(self, size: int, stride: int) -> float:
        """Return the seconds for each byte that a rank deals out among `size`, `stride` apart."""
        near = min(max(self.linked // stride, 1), size)
        return max((near - 1) / self.speeds.link, (size - near) / self.speeds.network) / size
