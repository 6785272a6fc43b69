"""This runs a model's MTP head as vLLM does, with transformers' blocks and one sample at a time."""

import copy

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from nemo_rl.models.meta_init import without_fla

_NEMOTRON = ("layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm")
_QWEN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


class HfMtpHead(torch.nn.Module):
    """This is the head in `folder`, beside `model`. Its weights have the trainer's names."""

    def __init__(self, folder, model):
        super().__init__()
        stored = load_file(folder / "model.safetensors")
        own = {name[4:]: it.float() for name, it in stored.items() if name.startswith("mtp.")}
        text = model.get_decoder()
        config = copy.deepcopy(text.config)
        if is_nemotron := config.model_type == "nemotron_h":
            config.layers_block_type = config.mtp_layers_block_type
        else:
            config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        *of_inputs, last = (own.pop(f"{it}.weight") for it in (_NEMOTRON if is_nemotron else _QWEN))
        norm = "norm_f" if is_nemotron else "norm"
        with without_fla():
            self.body = type(text).from_pretrained(
                None,
                config=config,
                state_dict=own | {f"{norm}.weight": last},
                dtype=torch.float32,
                experts_implementation="eager",
            )
        self.body.set_input_embeddings(None)
        self.embedding_norm, self.hidden_norm = (copy.deepcopy(getattr(text, norm)) for _ in "eh")
        self.join = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        modules = self.embedding_norm, self.hidden_norm, self.join
        for module, weight in zip(modules, of_inputs, strict=True):
            module.weight.data = weight

    def forward(self, model, tokens):
        """Return the logits [tokens - 2, vocab] for `tokens[2:]`."""
        with torch.no_grad():
            hidden = model.get_decoder()(tokens[None, :-2], use_cache=False).last_hidden_state
            embedded = model.get_input_embeddings()(tokens[None, 1:-1])
        both = torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], dim=-1)
        states = self.body(inputs_embeds=self.join(both), use_cache=False).last_hidden_state
        return F.linear(states[0], model.lm_head.weight.detach())
