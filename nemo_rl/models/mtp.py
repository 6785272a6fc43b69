"""A multi-token prediction (MTP) head guesses the token after next, as a draft for the engines.

At each position it joins the model's last hidden state to the embedding of the next token, and runs
a few blocks of its own. It borrows the model's embedding and output layer. Nothing of the model
gets a gradient from it, so training the head does not change what the model learns.
"""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from nemo_rl.batch.packing import PackedRow
from nemo_rl.kernels.logits import tokens_per_chunk
from nemo_rl.models.families import family_of
from nemo_rl.models.family import MtpLayout
from nemo_rl.models.layers.attention import PACKED_ATTENTION
from nemo_rl.models.meta_init import build_skeleton, text_config
from nemo_rl.parallel.vocabulary import embed, row_logprobs
from nemo_rl.sampling import Sampling

if TYPE_CHECKING:
    from nemo_rl.models.causal_lm import CausalLM

MTP_PREFIX = "mtp."
"""The names of the head's weights begin with this, in the trainer and in a model's files."""
MODELS_WITH_MTP = "a Qwen3-Next, or a Qwen3.5 or NemotronV3 whose config.json declares an MTP head"


class MtpLoss(NamedTuple):
    """This is the head's summed cross-entropy on one packed row, and its number of targets."""

    total: Tensor
    targets: int


def mtp_layout(config: PreTrainedConfig) -> MtpLayout | None:
    """Describe the head that `config` declares, if its family can draft with it."""
    declare = family_of(config.model_type).mtp
    return declare(config.get_text_config()) if declare else None


def mtp_config(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """Return the config of a text model whose blocks are the head's, or None if it has no head."""
    if not (layout := mtp_layout(config)):
        return None
    text = text_config(config)
    text.update(dict(layout.blocks))
    return text


class MtpHead(nn.Module):
    """This holds the head's own weights. `body` is transformers' text model, less its embedding."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        super().__init__()
        layout, own_config = mtp_layout(config), mtp_config(config)
        assert layout and own_config
        self.body: Any = build_skeleton(own_config, dtype, PACKED_ATTENTION).get_decoder()
        self.body.set_input_embeddings(None)
        ((norm_name, norm),) = (it for it in self.body.named_children() if hasattr(it[1], "weight"))
        self.embedding_norm, self.hidden_norm = copy.deepcopy(norm), copy.deepcopy(norm)
        width = own_config.hidden_size
        self.join = nn.Linear(2 * width, width, bias=False, dtype=dtype, device="meta")
        self.last_norm_path = f"body.{norm_name}"
        self._stored_paths = {
            "body.layers": f"{MTP_PREFIX}layers",
            "embedding_norm": layout.embedding_norm,
            "hidden_norm": layout.hidden_norm,
            "join": layout.join,
            self.last_norm_path: layout.last_norm,
        }

    def stored_name(self, weight: str) -> str:
        """Return what a model's files call the entry `weight` of this module's state dict."""
        (path,) = (path for path in self._stored_paths if weight.startswith(f"{path}."))
        return self._stored_paths[path] + weight.removeprefix(path)

    def loss(
        self,
        model: "CausalLM",
        hidden: Tensor,
        row: PackedRow,
        temperature: float,
        chunk_size: int | None,
    ) -> MtpLoss:
        """Score the guesses from `hidden` [tokens, width], as a `Head` would be given it."""
        mesh, embedding = model.mesh, model.model.get_input_embeddings()
        embedded = embed(embedding, mesh.cp.local_chunk(row.next_tokens), mesh)
        if model.tied_weight and model.lm_head is not None:
            # The last stage holds this table only for the head. The copies of a weight on two
            # stages stay equal by adding their gradients, so this one needs a gradient of zero.
            embedded = embedded.detach() + 0 * embedded
        else:
            embedded = embedded.detach()
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden.detach())], dim=-1)
        states = model.run_blocks(self.body, self.join(both), row)

        table = model.vocabulary_tables[-1].get_parameter("weight").detach()
        # With a chunk size, no second copy of the logits' gradient is kept beside the policy's.
        chunk_size = chunk_size or tokens_per_chunk(states.device, len(table))
        shifted, vocab_size = _one_token_further(row), model.config.vocab_size
        sampling = Sampling(temperature)
        logprobs = row_logprobs(states, table, vocab_size, shifted, mesh, sampling, chunk_size)
        return MtpLoss(-logprobs.sampled.sum(), len(shifted.targets))


def _one_token_further(row: PackedRow) -> PackedRow:
    """Return `row` with the head's targets: those that follow another target of their sample.

    An engine samples the first token of a reply from the prompt, with no draft.
    """
    predicts = np.diff(row.targets_before).astype(bool)
    guesses = predicts & np.roll(predicts, -1)
    guesses[np.cumsum(row.segments.query_lengths) - 1] = False
    predictors = torch.from_numpy(guesses.nonzero()[0]).to(row.tokens.device, non_blocking=True)
    return replace(
        row,
        predictors=predictors,
        targets=row.next_tokens[predictors + 1],
        targets_before=np.concatenate([[0], guesses.cumsum()]),
    )
