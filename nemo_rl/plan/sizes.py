"""This module counts a rank's parameters under any layout by arithmetic alone.

`count_rank_parameters` takes seconds to parallelize a large model, which is too slow to compare
thousands of layouts. A test checks that both give the same counts.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from torch import Tensor, nn

from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.costs import Costs, TowerCosts
from nemo_rl.models.matrices import hidden_matrices
from nemo_rl.parallel.experts import RoutedExperts
from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.schedule import warm_up_passes
from nemo_rl.parallel.stages import Part, parts_by_stage
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded, kv_heads_of
from nemo_rl.parallel.vocabulary import VOCAB_ALIGNMENT
from nemo_rl.policy.memory_estimate import RankParameterCounts

# TP splits a weight by `outputs`, `kv_heads`, `inputs` or `vocabulary`, and EP by `experts`. Each
# TP rank has a `copy` of any other weight, except of those that FSDP alone shards, as a `whole`.
_Cut = Literal["outputs", "kv_heads", "inputs", "vocabulary", "experts", "copy", "whole"]


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    cut: _Cut
    is_frozen: bool
    is_matrix: bool
    kv_heads: int
    """A weight that is cut by `kv_heads` has this many."""


class _Size(NamedTuple):
    """These count elements on the first rank of a stage, except the largest, which are unsplit."""

    gathered: int
    held: int
    frozen: int
    largest: int
    in_matrices: int
    largest_matrix: int


class PerToken(NamedTuple):
    """These are sums over all blocks, for one token."""

    expert_products: int
    between: int
    """This and `inside` count elements of activations, as `SavedActivations` does."""
    inside: int
    routed: int
    """The token's copies for its experts have this many elements."""


class ModelSizes:
    """This holds the shapes of a model's weights, and how each would be split."""

    def __init__(self, config: ModelConfig, max_length: int) -> None:
        self._model = model = config.build()
        self._block_costs = [
            Costs.of([block], model.config).products_in_blocks(max_length) for block in model.blocks
        ]
        self._lora = config.lora
        if config.lora:
            config.lora.add_to(model)
        self.costs = model.costs
        self.attentions = Counter(model.costs.attentions)
        self.dimensions = model.dimensions
        self.token_split_modules = sum(
            isinstance(split, SequenceSharded) and split.gathers for split in model.splits.values()
        )
        """TP splits this many modules by tokens, and `weight_split_modules` by their weights."""
        self.weight_split_modules = sum(
            not isinstance(split, SequenceSharded) for split in model.splits.values()
        )

        cuts = _cuts(model)
        matrices = {model.get_parameter(name) for name in hidden_matrices(model)}
        kv_heads = {
            weight: kv_heads_of(module)
            for module in model.splits
            for weight in module.parameters()
            if cuts.get(weight) == "kv_heads"
        }
        unseen = dict.fromkeys(model.parameters())

        def take(weights: Iterable[nn.Parameter]) -> tuple[_Weight, ...]:
            taken = list(weights)
            for weight in taken:
                del unseen[weight]
            return tuple(
                _Weight(
                    tuple(it.shape),
                    cuts.get(it, "copy"),
                    not it.requires_grad,
                    it in matrices,
                    kv_heads.get(it, 0),
                )
                for it in taken
            )

        blocks = [take(block.parameters()) for block in model.blocks]
        self._block_kinds = list(dict.fromkeys(blocks))
        self._kind_of_block = [self._block_kinds.index(block) for block in blocks]
        self._mtp_blocks = [take(block.parameters()) for block in model.mtp_blocks]
        self._tables = [take(table.parameters()) for table in model.vocabulary_tables]
        self._tower = take(model.tower.parameters()) if model.tower else ()
        self._last_norm = take(unseen)
        groups = (*blocks, *self._mtp_blocks, *self._tables, self._tower, self._last_norm)
        self._weights = Counter(weight for group in groups for weight in group)
        saved = model.costs.saved_activations
        self.top_k = max(block.top_k for block in saved)
        in_experts = sum(weight.numel() for weight, cut in cuts.items() if cut == "experts")
        self.per_token = PerToken(
            expert_products=in_experts * self.top_k // max(self.dimensions.experts, 1),
            between=sum(block.between for block in saved),
            inside=sum(block.inside for block in saved),
            routed=sum(block.for_ep for block in saved),
        )
        self._parts: dict[tuple[int, int], list[list[Part]]] = {}
        self._shares: dict[tuple[int, int], float] = {}
        self._gathered: dict[tuple[int, int], Counter[int]] = {}

    def parts(self, layout: Layout) -> list[list[Part]]:
        """Return the parts of each stage, as `CausalLM.stage_parts` would."""
        key = layout.pipeline_parallel_size, layout.virtual_pipeline_parallel_size
        if key not in self._parts:
            self._parts[key] = parts_by_stage(
                layout, self._block_costs, self.costs.head_size, self.dimensions.first_blocks
            )
        return self._parts[key]

    def busiest_share(self, layout: Layout) -> float:
        """Return the share of the model's products that the busiest stage computes."""
        key = layout.pipeline_parallel_size, layout.virtual_pipeline_parallel_size
        if key not in self._shares:
            by_stage = [
                sum(self._block_costs[number] for part in parts for number in part.blocks)
                + (self.costs.head_size if parts[-1].is_last else 0)
                for parts in self.parts(layout)
            ]
            self._shares[key] = max(by_stage) / sum(by_stage)
        return self._shares[key]

    def gathered(self, layout: Layout) -> Counter[int]:
        """Count the elements that a rank would gather for the whole model.

        A key is the size of the TP or EP group that has split those weights, or 1.
        """
        key = layout.tensor_parallel_size, layout.expert_parallel_size
        if key not in self._gathered:
            elements = self._gathered[key] = Counter[int]()
            for weight, count in self._weights.items():
                size = self._size([weight], layout, math.lcm(*key))
                elements[_split_over(weight, layout)] += count * size.gathered
        return self._gathered[key]

    def check_lora(self, layout: Layout) -> None:
        """Refuse a layout in which a stage would have no adapter."""
        if self._lora:
            self._lora.check_stages(self.parts(layout))

    def counts(self, layout: Layout, ranks: int) -> list[RankParameterCounts]:
        """Return what `count_rank_parameters` would."""
        stages = layout.pipeline_parallel_size
        sharing = ranks // stages // layout.dp_replicate_size
        kinds = [self._size(kind, layout, sharing) for kind in self._block_kinds]
        tables = [self._size(table, layout, sharing) for table in self._tables]
        tower, norm = (self._size(it, layout, sharing) for it in (self._tower, self._last_norm))
        head_rows = self._split_shape(self._tables[-1][0], layout, sharing)[0]
        has_logits = self._model.score is None  # A score head is counted with the last norm.
        by_stage = []
        for stage, parts in enumerate(self.parts(layout)):
            has_input, has_head = parts[0].is_first, parts[-1].is_last
            numbers = [number for part in parts for number in part.blocks]
            blocks = [kinds[self._kind_of_block[number]] for number in numbers]
            outside = tables[:1] if has_input else []
            if has_head and has_logits:
                outside = tables if has_input or self._model.mtp is not None else tables[-1:]
            if has_head:
                outside = [*outside, norm]
                blocks += [self._size(block, layout, sharing) for block in self._mtp_blocks]
            everything = [*blocks, *outside, tower] if has_input else [*blocks, *outside]
            _, held, frozen, largest, in_matrices, largest_matrix = zip(*everything, strict=True)
            costs = replace(
                self.costs,
                saved_activations=self.costs.saved_on_stage(numbers, has_head),
                tower=self.costs.tower if has_input else TowerCosts(),
            )
            counts = RankParameterCounts(
                costs,
                held=sum(held),
                frozen=sum(frozen),
                blocks=[block.gathered for block in blocks],
                outside_blocks=sum(size.gathered for size in outside),
                head_rows=head_rows if has_head and has_logits else 0,
                largest_full_weight=max(largest),
                block_numbers=numbers,
                all_blocks=self.dimensions.blocks,
                in_flight=(warm_up_passes(stage, stages, len(parts)) + 1) / len(parts),
                in_matrices=sum(in_matrices),
                largest_matrix=max(largest_matrix),
            )
            by_stage.append(counts)
        return by_stage

    def _size(self, weights: Iterable[_Weight], layout: Layout, sharing: int) -> _Size:
        """Count the elements of `weights`, of which `sharing` ranks hold one copy between them."""
        gathered = held = frozen = largest = in_matrices = largest_matrix = 0
        for weight in weights:
            shape = self._split_shape(weight, layout, sharing)
            shards = sharing // _split_over(weight, layout)
            elements = math.prod(shape)
            # FSDP gives the first rank a full chunk of one dimension, as `fsdp._placement` chooses.
            chunked = shape[1] if len(shape) == 3 and shape[1] % shards == 0 else shape[0]
            shard = elements // chunked * math.ceil(chunked / shards)
            gathered += elements
            held += shard
            frozen += shard if weight.is_frozen else 0
            largest = max(largest, math.prod(weight.shape))
            if weight.is_matrix:
                in_matrices += shard
                largest_matrix = max(largest_matrix, math.prod(weight.shape[-2:]))
        return _Size(gathered, held, frozen, largest, in_matrices, largest_matrix)

    def _split_shape(self, weight: _Weight, layout: Layout, sharing: int) -> list[int]:
        """Return the shape of a weight after TP or EP has split it, and before FSDP shards it."""
        shape, tp = list(weight.shape), layout.tensor_parallel_size
        match weight.cut:
            case "outputs":
                shape[0] //= tp
            case "kv_heads":
                shape[0] //= min(tp, weight.kv_heads)
            case "inputs":
                shape[1] //= tp
            case "experts":
                shape[0] //= layout.expert_parallel_size
            case "vocabulary":
                multiple = math.lcm(sharing // tp, VOCAB_ALIGNMENT)
                shape[0] = math.ceil(shape[0] / (tp * multiple)) * multiple
        return shape


def _split_over(weight: _Weight, layout: Layout) -> int:
    """Return the size of the group whose ranks each have an FSDP group of their own."""
    if weight.cut == "experts":
        return layout.expert_parallel_size
    return 1 if weight.cut == "whole" else layout.tensor_parallel_size


def _cuts(model: CausalLM) -> dict[Tensor, _Cut]:
    """Say how `parallelize` would cut each weight that is not simply copied to the TP ranks."""
    cuts: dict[Tensor, _Cut] = {}

    def cut(module: nn.Module, how: _Cut, names: tuple[str, ...] = ()) -> None:
        for name, weight in module.named_parameters():
            if not names or name in names:
                cuts[weight] = how

    by_outputs = ("weight", "bias", "adapter.up")
    for module, split in model.splits.items():
        if isinstance(split, AttentionTP):
            for name in split.kv_layers(module):
                cut(module.get_submodule(name), "kv_heads", by_outputs)
            if split.per_head:
                cut(module, "outputs", split.per_head)
            split = MlpTP(split.query_layers(module), "o_proj")
        if isinstance(split, MlpTP):
            for name in split.inputs:
                cut(module.get_submodule(name), "outputs", by_outputs)
            cut(module.get_submodule(split.output), "inputs", ("weight", "adapter.down"))
        else:
            cut(module, "whole")
    for module in model.modules():
        if isinstance(module, RoutedExperts):
            cut(module, "experts")
    for table in model.vocabulary_tables:
        cut(table, "vocabulary", ("weight",))
    if model.tower:
        cut(model.tower, "whole")
    return cuts
