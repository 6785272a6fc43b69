"""This module plants faults that make the generator disagree with the trainer.

As a program, `with_mismatch 'FAULT [ARGUMENT]' WORDS...` runs `nemo-rl WORDS...` with one of them.
"""

import json
import sys
from dataclasses import replace
from functools import wraps
from itertools import count

import pytest
import torch

from nemo_rl.cli import main
from nemo_rl.cluster.in_process import InProcessActor
from nemo_rl.generation.generator import Generator
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.rollouts import weight_sync
from nemo_rl.sampling import Sampling
from nemo_rl.weight_sync.manifest import build_manifest


def plant(fault, monkeypatch):
    """Call the function of this module that `fault` names."""
    name, *arguments = fault.split()
    globals()[name](monkeypatch, *arguments)


def swapped(monkeypatch):
    """Swap the second block's key and value projections in each sync."""
    keys, values = "layers.1.self_attn.k_proj.weight", "layers.1.self_attn.v_proj.weight"

    def swap(tensor):
        old, new = (keys, values) if keys in tensor.name else (values, keys)
        return tensor._replace(name=tensor.name.replace(old, new))

    _change_manifest(monkeypatch, lambda tensors: [swap(tensor) for tensor in tensors])


def withheld(monkeypatch, name="0.mlp.up_proj.weight"):
    """Leave one tensor out of each sync."""

    def without_one(tensors):
        return [tensor for tensor in tensors if name not in tensor.name]

    _change_manifest(monkeypatch, without_one)


def stale(monkeypatch, syncs="1"):
    """Skip every weight sync after the first `syncs`."""
    calls, transfer = count(), weight_sync.WeightSync.transfer

    def transfer_or_skip(sync):
        if next(calls) < int(syncs):
            transfer(sync)

    monkeypatch.setattr(weight_sync.WeightSync, "transfer", transfer_or_skip)


def sampling(monkeypatch):
    """Sample at another temperature, and with top-k."""
    _sample_with(monkeypatch, Sampling(0.7, top_k=20))


def nucleus(monkeypatch):
    """Sample with a top-p so mild that it could pass for rounding in bfloat16."""
    _sample_with(monkeypatch, Sampling(top_p=0.95))


def routing(monkeypatch):
    """Make the routers pass over the last expert that they should choose, and take the next."""

    def second_best(scores, k, dim, **_):
        values, experts = scores.topk(min(k + 1, scores.shape[dim]), dim)
        kept = [*range(k - 1), -1]
        return values[..., kept], experts[..., kept]

    _patch_engines(monkeypatch, torch, "topk", second_best)


def activation(monkeypatch):
    """Give the generator another activation function, with the same weights and settings."""
    _patch_engines(monkeypatch, torch.nn.functional, "silu", lambda x, **_: torch.tanh(x))


def overridden(monkeypatch, key, value):
    """Change a key of the text model's config for the engines, and not for the trainer."""
    start = Generator.start

    def start_changed(generator):
        base = generator.spec.base_model
        overrides = {key: json.loads(value)}
        if "text_config" in base.config.raw:
            overrides = {"text_config": overrides}
        config = replace(ModelConfig.read(base.folder, overrides), tower=base.config.tower)
        generator.spec = replace(generator.spec, base_model=replace(base, config=config))
        return start(generator)

    monkeypatch.setattr(Generator, "start", start_changed)


def _change_manifest(monkeypatch, change):
    def changed(*arguments):
        return {section: change(tensors) for section, tensors in build_manifest(*arguments).items()}

    monkeypatch.setattr(weight_sync, "build_manifest", changed)


def _sample_with(monkeypatch, other):
    submit = Generator.submit

    def submit_changed(generator, requests, seed):
        changed = [it._replace(request=replace(it.request, sampling=other)) for it in requests]
        return submit(generator, changed, seed)

    monkeypatch.setattr(Generator, "submit", submit_changed)


def _patch_engines(monkeypatch, module, name, replacement):
    """Replace a function of `module` for the engines, and not for the trainer."""
    start = Generator.start

    def start_patched(generator):
        for engine in generator._engines:
            if isinstance(engine.actor, InProcessActor):
                _patch_during_calls(engine.actor, module, name, replacement)
            else:
                call_inside = engine.actor.handle.__ray_call__
                call_inside.remote(lambda _: setattr(module, name, replacement))
        return start(generator)

    monkeypatch.setattr(Generator, "start", start_patched)


def _patch_during_calls(actor, module, name, replacement):
    """Patch only while `actor` runs, since the trainer is in the same process."""
    call = actor.call

    @wraps(call)
    def call_patched(*args, **kwargs):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(module, name, replacement)
            return call(*args, **kwargs)

    actor.call = call_patched


if __name__ == "__main__":
    plant(sys.argv[1], pytest.MonkeyPatch())
    sys.exit(main(sys.argv[2:]))
