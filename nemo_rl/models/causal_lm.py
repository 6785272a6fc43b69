"""`CausalLM` runs a transformers model on a packed row, and predicts the row's targets."""

from collections.abc import Iterator, Sequence, Set
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.batch.images import Images
from nemo_rl.batch.packing import PackedRow, pack
from nemo_rl.errors import UserError
from nemo_rl.kernels.logprobs_chunked import Logprobs
from nemo_rl.models.costs import Costs
from nemo_rl.models.families import family_of, tower_of
from nemo_rl.models.family import Family
from nemo_rl.models.heads import Head, LogprobHead, Predictions, ScoreHead, has_score_head
from nemo_rl.models.layers.attention import PACKED_ATTENTION
from nemo_rl.models.layers.experts import Experts
from nemo_rl.models.layers.image_tokens import BidirectionalSegments, grid_positions, with_images
from nemo_rl.models.layers.packed_metadata import PackedMetadata
from nemo_rl.models.layers.recurrent import RecurrentMixer
from nemo_rl.models.layers.vision import Tower, TowerUse
from nemo_rl.models.meta_init import build_skeleton, build_tower, keep_in_float32
from nemo_rl.models.moe.aux_loss import router_aux_loss
from nemo_rl.models.moe.router_replay import with_routed_experts
from nemo_rl.models.moe.routers import RoutingRecorder, find_routers
from nemo_rl.models.mtp import MtpHead, MtpLoss
from nemo_rl.models.rotary import check_rotary_length
from nemo_rl.models.stage import StageBody
from nemo_rl.parallel.images import encode_images
from nemo_rl.parallel.layout import Dimensions, Layout
from nemo_rl.parallel.parallelize import Parallelizable
from nemo_rl.parallel.stages import Part, parts_by_stage
from nemo_rl.parallel.tensor import MlpTP, Split
from nemo_rl.parallel.vocabulary import embed
from nemo_rl.sampling import Sampling

_DEFAULT_SAMPLING = Sampling()


class Output(NamedTuple):
    """This is the model's result for a whole packed row, the same on all ranks that work on it."""

    predictions: Predictions
    """This is what the head returned. It is None before the last part of a pipeline."""
    aux_loss: Tensor | None
    """This is the sum of each sample's load-balancing loss times its number of targets. It is None
    unless the model has routers and was built `with_aux_loss`. A part gives its own routers' share.
    """
    hidden: Tensor | None = None
    """[tokens, width] Before the last part, these are this rank's hidden states for the next."""
    mtp_loss: MtpLoss | None = None
    """This is the loss of the model's MTP head, if that was asked for."""

    @property
    def logprobs(self) -> Logprobs:
        """This is `predictions` as `Logprobs`. It asserts that the head returned that type."""
        assert isinstance(self.predictions, Logprobs)
        return self.predictions


class CausalLM(Parallelizable):
    """This is the text model of `config`, with transformers' names for its weights.

    It is built on the meta device, and can run once it has been through `parallelize`. It takes
    images if `config` has a vision tower and `tower` is not "absent". The weights named in
    `float32_weights` are held and used in float32, whatever the precision. The default `head` gives
    log-probabilities, or scores if `config` has a score head, which replaces the output embedding.
    `with_mtp` adds the multi-token prediction head that `config` declares.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        dtype: torch.dtype = torch.float32,
        with_aux_loss: bool = False,
        tower: TowerUse = "absent",
        float32_weights: Set[str] = frozenset(),
        head: Head | None = None,
        with_mtp: bool = False,
    ) -> None:
        super().__init__()
        hf_model = build_skeleton(config, dtype, PACKED_ATTENTION)
        self.config = hf_model.config.get_text_config()
        self.family = family_of(config.model_type)
        self.model = hf_model.get_decoder()
        self.score: nn.Linear | None = None
        if has_score_head(config):  # It is always trained, so it is float32 even under LoRA.
            self.score = nn.Linear(self.config.hidden_size, 1, bias=False, device="meta")
        # A tied head is no module at all, so that nothing can untie it.
        has_lm_head = self.score is None and not self.config.tie_word_embeddings
        self.lm_head = hf_model.get_output_embeddings() if has_lm_head else None

        self.mtp = MtpHead(config, dtype) if with_mtp else None

        splits = dict(_declared_splits(self, self.family))
        for path, module in list(self.named_modules()):
            if swap := self.family.swaps.get(type(module).__name__):
                self.set_submodule(path, swap(module))
        self.float32_weights = float32_weights
        keep_in_float32(self, float32_weights)
        self.splits = {self.get_submodule(path): split for path, split in splits.items()}
        self.routers = find_routers(self.model, self.family.routers)
        self._recorder = RoutingRecorder(self.routers if with_aux_loss else {})
        self.head = head or (LogprobHead() if self.score is None else ScoreHead())
        self.blocks = list(self.model.layers)
        tables = [self.model.get_input_embeddings(), self.lm_head]
        self.vocabulary_tables = [table for table in tables if table is not None]
        self.parts = [Part(0, range(len(self.blocks)), is_last=True)]
        self._stage_body: StageBody | None = None
        self.routed_layers = len(self.routers)
        """The whole model has this many routers, of which a pipeline stage holds some."""
        self.dimensions = self._dimensions(config)
        self.tower: Tower | None = None
        if tower != "absent" and (kind := tower_of(config)):
            self.tower = build_tower(kind, config, dtype).requires_grad_(tower == "trained")
            self.tower_units = [*self.tower.blocks, self.tower]
        self.costs = Costs.of(self.blocks, self.config, self.tower)
        self._looks_ahead = with_mtp
        if self.mtp is not None:
            self.mtp_blocks = list(self.mtp.body.layers)
            of_mtp = Costs.of(self.mtp_blocks, self.config).saved_activations
            self.costs = replace(self.costs, mtp_activations=tuple(of_mtp))
        # A sample that shares a prefix keeps recurrent states, each as large as the values of
        # `key_dim` tokens. A shorter prefix would spare little more memory than they take.
        key_dims = [it.key_dim for it in self.modules() if isinstance(it, RecurrentMixer)]
        self.min_shared_prefix = None if with_aux_loss else max(key_dims, default=1)
        """A common prefix of this many tokens or more is computed once. None shares nothing, for
        the auxiliary loss needs each sample's tokens to be contiguous."""
        # A pipeline stage must know these things of the whole model.
        self._tower_kind = type(self.tower) if self.tower is not None else None
        self.operations = self._operations()
        paths = {module: path for path, module in self.named_modules()}
        self.layer_paths = [paths[layer] for layer in (*self.tower_units, tables[0], *self.blocks)]
        """These name any tower's units, the embedding and the blocks, in the order of their use."""

    def stage_parts(self, layout: Layout) -> list[list[Part]]:
        """Return the parts of each pipeline stage. The model must still be whole."""
        costs = [
            Costs.of([it], self.config).products_in_blocks(layout.max_length) for it in self.blocks
        ]
        return parts_by_stage(layout, costs, self.costs.head_size, self.dimensions.first_blocks)

    def keep_stage(self, layout: Layout, stage: int) -> None:
        self.parts = parts = self.stage_parts(layout)[stage]
        has_input, has_head = parts[0].is_first, parts[-1].is_last
        is_tied = self.lm_head is None and self.score is None
        embedding_path = self.layer_paths[len(self.tower_units)]
        ends_with_embedding = is_tied or self.mtp is not None
        keeps_embedding = has_input or (has_head and ends_with_embedding)
        if keeps_embedding and ends_with_embedding:
            self.tied_weight = f"{embedding_path}.weight"
        self._stage_body = StageBody(self.model, parts, keeps_embedding)
        if not has_head:
            self.lm_head = self.score = self.mtp = None
            self.mtp_blocks = ()
        if not has_input:
            self.tower, self.tower_units = None, ()
        held = set(self.modules())
        self.blocks = [block for block in self.blocks if block in held]
        self.vocabulary_tables = [table for table in self.vocabulary_tables if table in held]
        self.splits = {module: split for module, split in self.splits.items() if module in held}
        self.routers = {router: info for router, info in self.routers.items() if router in held}
        self.float32_weights = self.state_dict().keys() & self.float32_weights

    def _operations(self) -> set[str]:
        """Name the model's attention, convolution, recurrences and experts, where it has
        them, for the log of kernels.
        """
        mixers = {
            module.operation for module in self.modules() if isinstance(module, RecurrentMixer)
        }
        others = {"attention": self.costs.windows, "convolution": mixers, "experts": self.routers}
        return mixers | {name for name, present in others.items() if present}

    def pack(
        self,
        samples: Sequence[Tensor],
        loss_masks: Sequence[Tensor],
        images: Images | None = None,
        routed_experts: Sequence[Tensor] | None = None,
    ) -> PackedRow:
        """Join samples of token ids into one packed row for this model, on its device.

        `loss_masks[i][t]` says that token t of sample i is a target. A sample's first token never
        is. Images raise `ValueError` if the model has no tower. Router replay gives each sample's
        `routed_experts` [tokens, routed layers, top_k].
        """
        if self._tower_kind is None and any(images or ()):
            raise ValueError("the samples have images, and this model was built with no tower")
        longest = max(map(len, samples), default=0)
        check_rotary_length(self.config, longest, f"a sample of {longest} tokens")
        device = torch.device(self.mesh.device_type)
        slices, shortest = self.mesh.cp_tp, self.min_shared_prefix
        limits = shortest, images, routed_experts, self._looks_ahead
        row = pack(samples, loss_masks, device, slices.size, *limits)
        return with_routed_experts(row, routed_experts, slices) if routed_experts else row

    def forward(
        self,
        row: PackedRow,
        sampling: Sampling = _DEFAULT_SAMPLING,
        chunk_size: int | None = None,
        part: Part | None = None,
        hidden: Tensor | None = None,
        with_mtp: bool = False,
    ) -> Output:
        """Run the embedding, the blocks and the head on `row`, and compute any auxiliary loss.

        `sampling` gives the temperature, top-k and top-p of the log-probabilities. `chunk_size` is
        how many targets' logits the head computes at once, which by default it chooses itself. A
        pipeline stage runs one `part` at a time, on the `hidden` states of the part before it.
        `with_mtp` also runs any MTP head.
        """
        if self._stage_body and part is None:
            raise UserError(
                "this model is one stage of a pipeline, and cannot be called on its own; set "
                "pipeline_parallel_size=1, or train it with nemo-rl grpo or nemo-rl sft"
            )
        part = part or self.parts[0]
        hidden, keywords = self.embed(row) if hidden is None else (hidden, {})
        narrowed = self._stage_body.narrowed_to(part) if self._stage_body else nullcontext()
        with self._recorder.recording() as routings, narrowed:
            hidden = self.body(hidden, row, **keywords)
        predictions = self.head(self, hidden, row, sampling, chunk_size) if part.is_last else None
        aux_loss = None
        if routings:
            aux_loss = router_aux_loss(routings, row, self.mesh.cp_tp, self.routed_layers)
        mtp_loss = None
        if with_mtp and part.is_last and self.mtp is not None:
            mtp_loss = self.mtp.loss(self, hidden, row, sampling.temperature, chunk_size)
        # FSDP warns of an output that is a view.
        return Output(predictions, aux_loss, None if part.is_last else hidden.clone(), mtp_loss)

    def embed(self, row: PackedRow) -> tuple[Tensor, dict[str, Any]]:
        """Return the embeddings [tokens, width] of this rank's part of `row`, images included.

        The second result has any further inputs of the first blocks, as keywords for `body`. Like
        `body` and the head, this runs only inside `forward`, where FSDP gathers its weights.
        """
        tokens = self.mesh.cp.local_chunk(row.tokens)
        embedded = embed(self.model.get_input_embeddings(), tokens, self.mesh)
        if self.tower is None:
            return embedded, {}
        return with_images(embedded, *encode_images(self.tower, row, self.mesh))

    def body(self, hidden: Tensor, row: PackedRow, **keywords: Any) -> Tensor:
        """Run the blocks and the last norm on `hidden` [tokens, width], keeping its shape."""
        return self.run_blocks(self.model, hidden, row, **keywords)

    def run_blocks(
        self, text_model: nn.Module, hidden: Tensor, row: PackedRow, **keywords: Any
    ) -> Tensor:
        """Do as `body` does, with the model's own `text_model` or with that of its MTP head."""
        positions = self.mesh.cp.local_chunk(row.positions)[None]
        bidirectional = None
        if tower := self._tower_kind:
            if tower.grid_positions:
                positions = self.mesh.cp.local_chunk(grid_positions(row)).T[:, None]
            if tower.bidirectional and any(row.images):
                bidirectional = BidirectionalSegments(row)
        output: Tensor = text_model(
            inputs_embeds=hidden[None],
            position_ids=positions,
            use_cache=False,
            row=PackedMetadata(row, self.mesh, bidirectional),
            **keywords,
        ).last_hidden_state
        return output.squeeze(0)

    def _dimensions(self, config: PreTrainedConfig) -> Dimensions:
        tower = tower_of(config)
        levels = tower.deepstack_levels(config) if tower else 0
        heads = self.config.num_attention_heads
        layers = self.config.per_layer_config if self.family.per_layer else [self.config]
        counts = {getattr(layer, "num_key_value_heads", None) or heads for layer in layers}
        kv_heads, *fewer_kv_heads = sorted(counts, reverse=True)
        return Dimensions(
            config.model_type,
            splittable=bool(self.splits),
            query_heads=heads,
            kv_heads=kv_heads,
            fewer_kv_heads=tuple(fewer_kv_heads),
            mlp_widths=frozenset(
                module.get_parameter(f"{split.output}.weight").shape[1]
                for module, split in self.splits.items()
                if isinstance(split, MlpTP)
            ),
            experts=next(
                (module.count for module in self.modules() if isinstance(module, Experts)), 0
            ),
            blocks=len(self.blocks),
            first_blocks=min(max(levels, 1), len(self.blocks)),
        )


def _declared_splits(
    module: nn.Module, family: Family, prefix: str = ""
) -> Iterator[tuple[str, Split]]:
    """Yield the path and split of each outermost module that `family` declares a split for.

    A split says how TP divides a module and all that is inside it. So a shared expert's MLP follows
    the split of its mixture of experts, even if the family declares another split for MLPs.
    """
    for name, child in module.named_children():
        if split := family.splits.get(type(child).__name__):
            yield prefix + name, split
        else:
            yield from _declared_splits(child, family, f"{prefix}{name}.")
