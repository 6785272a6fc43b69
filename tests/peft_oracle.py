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
    layers = {name: paths[name.partition("adapter")[0]] for name in adapters}
    stacked = {name: name.split(".")[-2] for name in adapters if ".adapters." in name}
    config = peft.LoraConfig(
        r=DIM,
        lora_alpha=ALPHA,
        target_modules=[*{path for name, path in layers.items() if name not in stacked}],
        target_parameters=[*{f"{layers[name]}.{weight}" for name, weight in stacked.items()}],
    )
    hf_model.config.model_type = "any"  # Or peft would refuse Mamba2's out_proj, for a GPU's sake.
    model, parameters = peft.get_peft_model(hf_model, config), {}
    for name, path in layers.items():
        layer = hf_model.get_submodule(path)
        while name in stacked and layer.parameter_name != stacked[name]:
            layer = layer.base_layer
        parameters[name] = (layer.lora_A if name.endswith(".down") else layer.lora_B).default.weight
        _as_ours(name, parameters[name].data, adapters[name].shape).copy_(adapters[name])
    return model, parameters


def _as_ours(name, factor, shape):
    """View peft's factor in our `shape`. peft folds the experts into the adapter's rank."""
    if len(shape) == 2 or name.endswith(".down"):
        return factor.view(shape)
    return factor.view(*shape[1:], shape[0]).permute(2, 0, 1)


def peft_gradients(folder, adapters, batch, inputs=None):
    """Return the loss of `weighted_likelihood`, and each adapter's gradient."""
    model, parameters = with_peft(folder, adapters)
    loss = -(batch["advantages"] * hf_logprobs(model, batch, inputs)).mean()
    loss.backward()
    return loss.item(), {
        name: _as_ours(name, weight.grad, adapters[name].shape)
        for name, weight in parameters.items()
    }


def load_adapter(folder, adapter_folder):
    return peft.PeftModel.from_pretrained(tiny.hf_model(folder), adapter_folder)
