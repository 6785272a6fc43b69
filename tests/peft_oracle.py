"""The oracle for LoRA is peft's own layers, on unmodified transformers."""

import peft

from fixtures import tiny
from tests.oracle import hf_logprobs

DIM, ALPHA = 3, 7.5
LORA = {"enabled": True, "dim": DIM, "alpha": ALPHA}


def with_peft(folder, adapters):
    """Return the Hugging Face model with `adapters`, and peft's parameters under our names."""
    hf_model = tiny.hf_model(folder)
    paths = tiny.text_tensors((f"{path}.", path) for path, _ in hf_model.named_modules())
    layers = {name: paths[name.partition("adapter.")[0]] for name in adapters}
    config = peft.LoraConfig(r=DIM, lora_alpha=ALPHA, target_modules=[*{*layers.values()}])
    hf_model.config.model_type = "any"  # Or peft would refuse Mamba2's out_proj, for a GPU's sake.
    model, parameters = peft.get_peft_model(hf_model, config), {}
    for name, path in layers.items():
        factor = "lora_A" if name.endswith(".down") else "lora_B"
        parameters[name] = hf_model.get_parameter(f"{path}.{factor}.default.weight")
        parameters[name].data.copy_(adapters[name])
    return model, parameters


def peft_gradients(folder, adapters, batch, inputs=None):
    """Return the loss of `weighted_likelihood`, and each adapter's gradient."""
    model, parameters = with_peft(folder, adapters)
    loss = -(batch["advantages"] * hf_logprobs(model, batch, inputs)).mean()
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in parameters.items()}


def load_adapter(folder, adapter_folder):
    return peft.PeftModel.from_pretrained(tiny.hf_model(folder), adapter_folder)
