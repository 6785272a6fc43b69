"""This module estimates a model's arithmetic and memory, from its shapes before any sharding.

Memory is counted in elements, not bytes. A product is one multiply-add, which is 2 FLOPs.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from nemo_rl.batch.packing import PackedRow
from nemo_rl.models.families import FAMILIES
from nemo_rl.models.generic import configured_windows
from nemo_rl.models.heads import has_score_head, logit_cap
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.recurrent import RecurrentMixer
from nemo_rl.models.layers.vision import Tower
from nemo_rl.parallel.layout import Layout

# An uncompiled block keeps this many times as many activations as a compiled one, since it keeps
# its elementwise results too, many of them in float32.
_UNCOMPILED = 3
# Experts that the fused dispatcher does not compute itself pad, copy and scale their rows, and so
# hold this many times as much.
_OTHER_EXPERT_KERNELS = 2


class SavedActivations(NamedTuple):
    """These count, for each token, the elements that a compiled block saves for backward."""

    between: int
    """These lie between the modules that TP splits. Only sequence parallelism divides them."""
    inside: int
    """These lie inside the modules that TP splits."""
    in_experts: int
    """This many of the `inside` elements are the routed experts'."""
    for_ep: int
    """EP adds these, in the copies of tokens that cross ranks."""
    for_cp: int
    """CP adds these, in the copies of states that cross ranks."""
    for_async_tp: int
    """Async TP adds these, the inputs of an MLP's last matmul, which is then not compiled."""
    experts: int = 0
    top_k: int = 0
    per_expert_row: int = 0
    """In its backward pass, the fused dispatcher holds this many for each row that could come."""
    is_plain_mlp: bool = True
    """It is true if the fused dispatcher has a kernel for the experts' activation."""
    on_every_rank: int = 0
    """These lie inside the modules that TP splits, but no TP rank is spared any of them."""

    def of_fused_dispatch(self, ep: int, torch_experts: bool = True) -> int:
        """Count the fused dispatcher's elements for each token, whatever the routing.

        One more row for each rank stands for the tokens that are on their way.
        """
        rows = ep * min(self.top_k, self.experts // ep)
        factor = 1 if self.is_plain_mlp and torch_experts else _OTHER_EXPERT_KERNELS
        return factor * rows * self.per_expert_row + ep * self.for_ep // max(self.top_k, 1)


class AttentionCosts(NamedTuple):
    """These are the sizes of one layer's attention."""

    window: int | None
    products_per_pair: int
    """It takes this many products for each query and key that it sees."""
    keys_and_values: int
    """The keys and values of one token have this many elements."""
    heads: int
    head_dim: int
    """A head's query has this many elements. Its value may have fewer."""
    latent: int = 0
    """If keys and values are made from a latent, it has this many. A generator caches only that."""
    caps_scores: bool = False

    @classmethod
    def of(cls, module: Any, window: int | None) -> "AttentionCosts":
        """Measure the attention `module` of a declared family."""
        values = module.o_proj.weight.shape[1]
        if not hasattr(module, "kv_b_proj"):
            heads = values // module.head_dim, module.head_dim
            caps = bool(getattr(module, "attn_logit_softcapping", None))
            return cls(window, 2 * values, 2 * len(module.k_proj.weight), *heads, caps_scores=caps)
        both = module.num_heads * module.qk_head_dim + values
        latent = len(module.kv_a_proj_with_mqa.weight)
        return cls(window, both, both, module.num_heads, module.qk_head_dim, latent)


class TowerCosts(NamedTuple):
    """These are the costs of a vision tower. The defaults stand for a model that has none."""

    parameters: int = 0
    is_trained: bool = False
    blocks: int = 0
    width: int = 0
    patches_per_token: int = 0
    products_per_patch: int = 0
    """This counts the products in one block's linear layers, so not those of attention."""
    saved_per_patch: int = 0
    """One block, which is not compiled, saves this many elements for the backward pass."""
    windows: tuple[int, ...] = ()
    """Each block that attends only within windows has the number of patches in one here."""
    saved_by_projectors: int = 0
    """The layers that follow the blocks save this many elements for each token."""

    @classmethod
    def of(cls, tower: Tower) -> "TowerCosts":
        linears = [module for module in tower.blocks[0].modules() if isinstance(module, nn.Linear)]
        width = linears[0].in_features
        *mlp_inputs, _ = (
            it for it in tower.blocks[0].get_submodule("mlp").modules() if it in linears
        )
        units = sum(linear.out_features for linear in mlp_inputs)
        in_blocks = {module for block in tower.blocks for module in block.modules()}
        projectors = [
            it for it in tower.modules() if isinstance(it, nn.Linear) and it not in in_blocks
        ]
        return cls(
            parameters=sum(weight.numel() for weight in tower.parameters()),
            is_trained=any(weight.requires_grad for weight in tower.parameters()),
            blocks=len(tower.blocks),
            width=width,
            patches_per_token=tower.patches_per_token,
            products_per_patch=sum(linear.weight.numel() for linear in linears),
            # An MLP saves its units before and after their activation.
            saved_per_patch=tower.saved_widths * width + 2 * units,
            windows=tuple(tower.windows),
            # Each saves its input, and so does the norm or the activation before it.
            saved_by_projectors=2 * sum(linear.in_features for linear in projectors),
        )

    def flops(self, tokens: int, with_backward: bool = True) -> float:
        """Return the blocks' FLOPs for an image of `tokens`. Frozen ones have no backward pass."""
        patches = tokens * self.patches_per_token
        keys = self.blocks * patches - sum(max(patches - window, 0) for window in self.windows)
        products = patches * (self.blocks * self.products_per_patch + 2 * self.width * keys)
        return (6.0 if self.is_trained and with_backward else 2.0) * products

    def saved(self, layout: Layout) -> float:
        """Return the activation elements per token on one rank, if a packed row is all images.

        A frozen tower saves none.
        """
        if not self.is_trained:
            return 0.0
        per_patch = self.blocks * self.saved_per_patch
        if layout.activation_checkpointing:
            per_patch = self.blocks * self.width + self.saved_per_patch
        return (per_patch * self.patches_per_token + self.saved_by_projectors) / layout.cp_tp_size


@dataclass(frozen=True)
class Costs:
    """These are the sizes from which a model's FLOPs, activations and caches are estimated."""

    width: int
    vocab_size: int
    """The head has this many outputs for each token. A score head has 1."""
    parameters: int
    """This counts the parameters of the text model's blocks, embedding and head."""
    products_per_token: int
    """This counts one token's products in all blocks, except those of queries with keys."""
    attentions: list[AttentionCosts]
    saved_activations: list[SavedActivations]
    """This is what each block saves for the backward pass."""
    cached_per_token: int
    """A generator's key-value cache holds this many elements for each token."""
    state_size: int
    """The recurrent states of one sample hold this many elements."""
    tower: TowerCosts
    is_frozen: bool = False
    """It is true if only LoRA adapters are trained. The estimates omit the adapters' own cost."""
    caps_logits: bool = False
    mtp_activations: tuple[SavedActivations, ...] = ()
    """The blocks of an MTP head that is trained save these. The other sizes leave that head out."""

    @property
    def windows(self) -> list[int | None]:
        """This is each attention layer's sliding window, or None if it has none."""
        return [attention.window for attention in self.attentions]

    @property
    def head_size(self) -> int:
        return self.width * self.vocab_size

    @classmethod
    def of(
        cls, blocks: Sequence[nn.Module], config: PreTrainedConfig, tower: Tower | None = None
    ) -> "Costs":
        width = config.hidden_size
        top_k = getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", 0)) or 0
        modules = [module for block in blocks for module in block.modules()]
        attentions = _attentions(blocks, config)
        outputs = 1 if has_score_head(config) else config.vocab_size
        is_tied = config.tie_word_embeddings and not has_score_head(config)
        tables = width * (config.vocab_size + (0 if is_tied else outputs))
        return cls(
            width,
            outputs,
            parameters=tables
            + sum(weight.numel() for block in blocks for weight in block.parameters()),
            products_per_token=sum(_products(module, top_k) for module in modules),
            attentions=attentions,
            cached_per_token=sum(it.latent or it.keys_and_values for it in attentions),
            state_size=sum(
                module.state_size for module in modules if isinstance(module, RecurrentMixer)
            ),
            saved_activations=[_saved_by(block, width, top_k) for block in blocks],
            tower=TowerCosts.of(tower) if tower else TowerCosts(),
            caps_logits=bool(logit_cap(config)),
        )

    def saved_on_stage(self, blocks: Sequence[int], has_head: bool) -> list[SavedActivations]:
        """Return `saved_activations` for a pipeline stage with the blocks of these numbers."""
        of_mtp = self.mtp_activations if has_head else ()
        return [*(self.saved_activations[number] for number in blocks), *of_mtp]

    def products_in_blocks(self, max_length: int) -> int:
        """Estimate one token's products in the blocks, if samples have half of `max_length`."""
        length = max(max_length // 2, 1)
        pairs: Counter[int] = Counter()
        for attention in self.attentions:
            pairs[attention.products_per_pair] += attended_pairs(length, attention.window)
        in_attention = sum(each * (count // length) for each, count in pairs.items())
        return self.products_per_token + in_attention

    def training_flops(self, row: PackedRow, with_backward: bool = True) -> float:
        """Estimate the FLOPs of the forward pass over `row`, and by default the backward one.

        They are the total for all ranks that work on the row, and leave out any recomputation.
        """
        segments = list(zip(row.segments.query_lengths, row.segments.key_lengths, strict=True))
        in_attention = sum(
            layers
            * per_pair
            * (attended_pairs(keys, window) - attended_pairs(keys - queries, window))
            for (window, per_pair, *_), layers in Counter(self.attentions).items()
            for queries, keys in segments
        )
        dense = self.products_per_token * len(row.tokens) + self.head_size * len(row.targets)
        image_sizes = [placement.image.size for placement in row.placed_images()]
        images = sum(self.tower.flops(size, with_backward) for size in image_sizes)
        forward = 2.0 * (dense + in_attention)
        if not with_backward:
            return forward + images
        # A frozen weight needs no gradient, which spares one of a layer's three matmuls.
        spared = 2.0 * dense if self.is_frozen else 0.0
        return 3 * forward - spared + images

    def activations(
        self, layout: Layout, compiled: bool, expert_load: float = 1, torch_experts: bool = True
    ) -> tuple[float, list[float]]:
        """Estimate the elements of activations on one rank, for each token of a packed row.

        The first result counts the elements that the forward pass has saved when the backward pass
        starts. The second has, for each block, the further elements held during that block's
        backward pass.

        Under EP, the busiest rank's experts get `expert_load` times the mean number of tokens. The
        memory for the extra tokens is counted only in the second result, and so for one block at a
        time, since each block has its own busiest rank. The fused dispatcher saves none of the
        experts' activations, and counts the worst case in the second result. That is larger unless
        the experts run on torch's grouped matmul, as `torch_experts` says.
        """
        tp, cp = layout.tensor_parallel_size, layout.context_parallel_size
        ep = layout.expert_parallel_size
        slices = tp if layout.sequence_parallel else 1
        # Under SP, attention and the MLP each save their all-gathered input.
        gathered = 2 * self.width if slices > 1 else 0
        factor = 1 if compiled else _UNCOMPILED
        blocks, surpluses = [], []
        for saved in self.saved_activations:
            others = saved.between / slices + (saved.inside - saved.in_experts) / tp
            others += saved.on_every_rank
            for_cp = saved.for_cp / tp if cp > 1 else 0
            for_async_tp = saved.for_async_tp / tp if layout.overlaps_tp else 0
            if layout.fuses_dispatch:
                experts, surplus = 0.0, saved.of_fused_dispatch(ep, torch_experts) / tp
            else:
                experts = (saved.in_experts * factor + (saved.for_ep if ep > 1 else 0)) / tp
                surplus = 2 * (expert_load - 1) * experts
            blocks.append(gathered + others * factor + for_cp + for_async_tp + experts)
            surpluses.append(surplus)
        # A backward pass holds gradients as large as the block's activations, and also whichever of
        # those activations are not counted among the saved ones.
        if layout.activation_checkpointing:
            kept, copies = len(blocks) * self.width / slices, 2
        else:
            kept, copies = sum(blocks), 1
        added = [
            (copies * block + surplus) / cp
            for block, surplus in zip(blocks, surpluses, strict=True)
        ]
        return self.tower.saved(layout) + kept / cp, added


def _attentions(blocks: Sequence[nn.Module], config: PreTrainedConfig) -> list[AttentionCosts]:
    family = FAMILIES.get(config.model_type)
    if family and not family.window_in_config:
        return [
            AttentionCosts.of(module, getattr(module, "sliding_window", None))
            for block in blocks
            for module in block.modules()
            if hasattr(module, "o_proj")
        ]
    # Other models, such as Phi-3, may keep the window only in their config.
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    sizes = 2 * heads * head_dim, 2 * kv_heads * head_dim, heads, head_dim
    return [AttentionCosts(window, *sizes) for window in configured_windows(config, len(blocks))]


def attended_pairs(tokens: int, window: int | None) -> int:
    """Count the query-key pairs that causal attention computes in a sample's first `tokens`."""
    reach = min(tokens, window or tokens)
    return tokens * reach - reach * (reach - 1) // 2


def _products(module: nn.Module, top_k: int) -> int:
    """Count the products that `module` itself, without its children, takes for one token."""
    if isinstance(module, Experts):
        return top_k * sum(module.matrix(name)[0].numel() for name in module.parts)
    if isinstance(module, RecurrentMixer):
        return 2 * module.state_size  # Each token writes the state and reads it.
    # This covers linear layers, convolutions and routers.
    return sum(weight.numel() for weight in module.parameters(recurse=False) if weight.ndim > 1)


def _saved_by(block: nn.Module, width: int, top_k: int) -> SavedActivations:
    """Count the elements per token that a compiled `block` keeps for the backward pass.

    They are the outputs of norms and matmuls, and what the kernels between compiled parts keep.
    """
    inside = in_experts = for_ep = for_cp = mlp_units = experts = per_expert_row = 0
    is_plain_mlp, on_every_rank = True, 0
    module: Any
    for name, module in block.named_modules():
        if isinstance(module, Experts):
            first, second = (module.matrix(part).shape for part in module.parts)
            in_experts += top_k * (first[1] + second[1])
            for_ep += top_k * width
            experts, is_plain_mlp = module.count, module.as_mlp() is not None
            # A row has the input and output of both matmuls and their gradients, but for the last
            # output, which is freed.
            per_expert_row = 2 * (sum(first[1:]) + second[2]) + second[1]
        elif isinstance(module, RecurrentMixer):
            inside += module.saved_per_value * module.heads * module.value_dim
            for_cp += 3 * module.heads * module.value_dim
        elif isinstance(module, nn.Linear) and name.endswith("o_proj"):
            inside += module.in_features
            for_cp += 2 * module.in_features
        elif isinstance(module, nn.Linear) and not name.endswith(("down_proj", "out_proj")):
            inside += module.out_features
        elif isinstance(module, nn.Linear) and name.endswith("down_proj"):
            mlp_units += module.in_features
        if hasattr(module, "kv_b_proj"):
            # Every TP rank saves the latents, before and after their norms. Attention saves keys,
            # padded values and a padded output, in place of what the linear layers read and write.
            made = (module.q_a_proj, module.kv_a_proj_with_mqa)
            latents = sum(len(linear.weight) for linear in made if linear is not None)
            on_every_rank += 2 * latents
            keys, values = module.num_heads * module.qk_head_dim, module.o_proj.weight.shape[1]
            inside += 3 * keys - len(module.kv_b_proj.weight) - latents
            for_cp += 2 * (keys - values)
        if hasattr(module, "q_norm"):
            inside += module.get_parameter("o_proj.weight").shape[1]  # It saves normed queries too.
    norms = sum("norm" in name for name, _ in block.named_children())
    between = (3 * norms + 2) * width // 4
    of_dispatch = experts, top_k, per_expert_row, is_plain_mlp
    for_async_tp = 0 if experts else mlp_units  # TP does not split a shared expert.
    return SavedActivations(
        between,
        inside + in_experts,
        in_experts,
        for_ep,
        for_cp,
        for_async_tp,
        *of_dispatch,
        on_every_rank,
    )
