"""`nemo-rl` with a generator that is wrong: `FAULT ARGUMENTS...`."""

import sys
from dataclasses import replace

import torch

from nemo_rl.cli import main
from nemo_rl.generation.generator import Generator
from nemo_rl.rollouts import weight_sync
from nemo_rl.sampling import Sampling
from nemo_rl.weight_sync.transports import BucketHandle
from tests.functional.withhold_syncs import allow_syncs


def change_parcels(change):
    weight_sync.BucketHandle = lambda entries, *rest: BucketHandle(change(entries), *rest)


def swapped():
    """The second block's keys and values."""

    def other(name):
        keys, values = "layers.1.self_attn.k_proj.weight", "layers.1.self_attn.v_proj.weight"
        return name.replace(keys, values) if keys in name else name.replace(values, keys)

    change_parcels(lambda entries: [replace(it, name=other(it.name)) for it in entries])


def withheld():
    change_parcels(lambda entries: [it for it in entries if "0.mlp.up_proj.weight" not in it.name])


def stale():
    allow_syncs(1)


def sample_with(other):
    submit = Generator.submit
    Generator.submit = lambda generator, jobs, seed: submit(
        generator, [(key, replace(request, sampling=other)) for key, request in jobs], seed
    )


def sampling():
    sample_with(Sampling(0.7, top_k=20))


def nucleus():
    """So mild that it could pass for rounding in bfloat16."""
    sample_with(Sampling(top_p=0.95))


def inside_engines(function):
    start = Generator.start

    def started(generator):
        for replica in generator._replicas:
            replica.actor.handle.__ray_call__.remote(lambda _: function())
        return start(generator)

    Generator.start = started


def routing():
    """Routers pass over the last expert that they should choose, for the next."""

    def plant():
        def second_best(scores, k, dim, **_):
            values, experts = scores.topk(min(k + 1, scores.shape[dim]), dim)
            kept = [*range(k - 1), -1]
            return values[..., kept], experts[..., kept]

        torch.topk = second_best

    inside_engines(plant)


def activation():
    """The same weights and settings, in another function."""
    inside_engines(lambda: setattr(torch.nn.functional, "silu", torch.tanh))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
