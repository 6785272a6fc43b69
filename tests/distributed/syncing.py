"""This helper runs a real weight sync between the ranks of a test, with no engine."""

import re
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn

from nemo_rl.models.families import family_of
from nemo_rl.weight_sync.groups import Rendezvous
from nemo_rl.weight_sync.manifest import Needs, build_manifest
from nemo_rl.weight_sync.plan import plan_sync
from nemo_rl.weight_sync.receiver import Receiver
from nemo_rl.weight_sync.sender import Sender, SenderConfig, holdings_of


class _Recorder:
    model = nn.Linear(1, 1)
    keeps_tensors = True
    needs = Needs()

    def __init__(self):
        self.tensors = {}

    def loading(self):
        return nullcontext(self._record)

    def _record(self, tensors):
        for name, tensor in tensors:
            assert name not in self.tensors
            self.tensors[name] = tensor.clone()


def synced_weights(trainer, with_frozen=True):
    """Return the tensors that an engine on this rank's device would load. Every rank must call.

    LoRA's adapters are merged in.
    """
    model, base_model = trainer.policy.model, trainer.policy.base_model
    rank, size = dist.get_rank(), dist.get_world_size()
    holdings = [None] * size
    dist.all_gather_object(holdings, holdings_of(model, getattr(torch, trainer.config.precision)))
    needs = [Needs()] * size
    plans = plan_sync(build_manifest(base_model, holdings, needs), holdings, needs, True, 2**17)
    sender = Sender(SenderConfig(plans[rank], Rendezvous("", rank, size)), model, trainer.device)
    recorder = _Recorder()
    Receiver(sender.exchange, recorder, base_model).receive(with_frozen)
    return recorder.tensors


def as_stored(sent, family):
    """Fuse the experts that a sync `sent` one by one, if the files of `family` have them fused."""
    if not family_of(family).stores_fused_experts:
        return sent
    stored, pieces = {}, {}
    for name, tensor in sorted(sent.items()):  # That puts an expert's gate before its up_proj.
        if found := re.fullmatch(r"(.*\.experts\.)(\d)\.(\w+)(\.weight)?", name):
            layer = "gate_up_proj" if found[3] in ("gate_proj", "up_proj") else found[3]
            pieces.setdefault(found[1] + layer, {}).setdefault(found[2], []).append(tensor)
        else:
            stored[name] = tensor
    fused = {name: torch.stack([*map(torch.cat, it.values())]) for name, it in pieces.items()}
    return stored | fused
