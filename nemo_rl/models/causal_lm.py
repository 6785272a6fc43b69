"""A transformers model that takes a packed row and returns its targets' log-probabilities."""

import copy

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from nemo_rl.kernels.logprobs import Logprobs, target_logprobs
from nemo_rl.kernels.sampling import Sampling
from nemo_rl.models.attention import PACKED_ATTENTION
from nemo_rl.parallel.packing import PackedRow
from nemo_rl.parallel.parallelize import Parallelizable

_PLAIN = Sampling()


def build_skeleton(config: PreTrainedConfig, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """transformers' model for `config`, with real buffers and parameters on the meta device."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"))

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=dtype, attn_implementation=attention
        )
    return model


class CausalLM(Parallelizable):
    """Built on the meta device, with transformers' names for its parameters."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        stock = build_skeleton(config, dtype, PACKED_ATTENTION)
        self.config = stock.config
        self.model = stock.base_model
        self.blocks = list(self.model.layers)
        # A tied head is no module at all, so that nothing can untie it.
        self.lm_head = None if config.tie_word_embeddings else stock.get_output_embeddings()

    @property
    def head(self) -> torch.Tensor:
        """[vocab, width]"""
        weight: torch.Tensor = (self.lm_head or self.model.get_input_embeddings()).weight
        return weight

    @property
    def aliases(self) -> dict[str, str]:
        """Second names under which a checkpoint may store a parameter."""
        return {} if self.lm_head else {"lm_head.weight": "model.embed_tokens.weight"}

    def forward(
        self, row: PackedRow, sampling: Sampling = _PLAIN, chunk_size: int | None = None
    ) -> Logprobs:
        hidden = self.model(
            input_ids=row.tokens[None], position_ids=row.positions[None], use_cache=False, row=row
        ).last_hidden_state.squeeze(0)
        return target_logprobs(hidden[row.predictors], self.head, row.targets, sampling, chunk_size)
