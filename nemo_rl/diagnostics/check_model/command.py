"""This module is `nemo-rl check-model`: it chooses a layout, runs both passes, and judges them."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessException
from transformers.utils import logging as transformers_logging

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.cluster.local_ranks import run_on_ranks
from nemo_rl.config.policy import PolicyConfig
from nemo_rl.diagnostics.check_model.comparison import HEAD, REFERENCE_FILE, Errors, errors_on_rank
from nemo_rl.diagnostics.check_model.reference import Reference, random_batch, run_reference
from nemo_rl.diagnostics.check_model.shrinking import VOCAB_SIZE, shrink
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.files import expanded, read_json
from nemo_rl.hf import stock
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.models.rotary import fixed_rotary_length
from nemo_rl.parallel.layout import Dimensions, Layout, check_layout, clashes

OUTPUT_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 1e-3
_MOST_PARAMETERS = 200_000_000
_MOST_RANKS = 32


@dataclass(frozen=True)
class Axes:
    """These are the sizes of the parallel axes to check. `dp` is the data-parallel size."""

    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1
    dp: int = 1
    sp: bool = False

    @classmethod
    def most_for(cls, model: Dimensions) -> "Axes":
        """Return 2 for each axis that can split `model`, with data parallelism if none can."""
        axes = cls()
        changes: tuple[dict[str, Any], ...] = (
            {"tp": 2, "sp": True},
            {"cp": 2},
            {"ep": 2},
            {"pp": 2},
        )
        for change in changes:
            more = replace(axes, **change)
            if not any(clashes(more.layout, more.ranks, model)):
                axes = more
        return axes if axes.ranks > 1 else cls(dp=2)

    @property
    def ranks(self) -> int:
        return self.pp * math.lcm(self.dp * self.tp * self.cp, self.ep)

    @property
    def dtensor_cfg(self) -> dict[str, Any]:
        return {
            "tensor_parallel_size": self.tp,
            "sequence_parallel": self.sp,
            "context_parallel_size": self.cp,
            "expert_parallel_size": self.ep,
            "pipeline_parallel_size": self.pp,
        }

    @property
    def layout(self) -> Layout:
        return Layout(**self.dtensor_cfg)

    def __str__(self) -> str:
        sizes = {"tp": self.tp, "cp": self.cp, "ep": self.ep, "pp": self.pp, "dp": self.dp}
        words = [f"--{name} {size}" for name, size in sizes.items() if size > 1]
        return " ".join([*words, "--sp"] if self.sp else words) or "--dp 1"


def check_model(name: str, axes: Axes | None = None, seed: int = 1) -> None:
    """Compare the trainer with transformers on a small model like `name`, and print the result.

    `name` is a hub name, a folder or a config file. `axes` is by default the most that the model
    allows. A model or a layout that a run would refuse raises that same `UserError`, and a mismatch
    raises `RunStopped`.
    """
    model = _read_config(name)
    axes = axes or Axes.most_for(model.dimensions)
    check_layout(axes.layout, axes.ranks, model.dimensions)
    if axes.ranks > _MOST_RANKS:
        raise UserError(
            f"{axes} takes {axes.ranks} processes on this machine; lower the sizes until their "
            f"product is at most {_MOST_RANKS}"
        )
    small = ModelConfig.of(shrink(model, axes.layout), {}, f"the shrunken {name}")
    if small.costs.parameters > _MOST_PARAMETERS:
        raise UserError(
            f"{name} still has {small.costs.parameters:,} parameters once it is shrunk; lower its "
            "sizes in a copy of its config.json, and check that"
        )
    print(_describe(name, model, small, axes), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        with _quiet_transformers():
            reference = _prepare(Path(scratch), name, small, axes, seed)
        config = PolicyConfig.model_validate(
            {"model_name": scratch, "precision": "float32", "dtensor_cfg": axes.dtensor_cfg}
        )
        try:
            by_rank = run_on_ranks(axes.ranks, errors_on_rank, config)
        except ProcessException as error:
            raise RunStopped(f"the trainer's pass failed: {str(error).strip()}") from error
    _judge(reference, by_rank)


def _read_config(name: str) -> ModelConfig:
    path = expanded(name)
    if not path.is_file():
        return ModelConfig.read(fetch(name, "NAME"), {})
    if path.name == "config.json":  # The files beside it may show that the model is quantized.
        return ModelConfig.read(path.absolute().parent, {})
    return ModelConfig.of(read_json(path), {}, name)


def _describe(name: str, model: ModelConfig, small: ModelConfig, axes: Axes) -> str:
    family = "" if model.family.splits else " of no declared family, which only FSDP can shard"
    lines = [
        f"{name} is a {model.parsed.model_type} model{family}.",
        f"It is shrunk to its first {small.dimensions.blocks} of {model.dimensions.blocks} blocks, "
        f"and to {small.costs.parameters:,} of {model.costs.parameters:,} parameters.",
    ]
    if model.text is not model.parsed:
        lines.append("Only its text model is checked, and not its vision tower.")
    if length := fixed_rotary_length(model.text):
        lines.append(f"Its rotary scaling limits a run to samples of {length} tokens.")
    lines.append(f"Comparing with transformers, in float32, on {axes.ranks} CPU rank(s): {axes}")
    return "\n".join(lines)


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars, and its advice to install faster kernels."""
    with ExitStack() as cleanup:
        cleanup.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        if transformers_logging.is_progress_bar_enabled():
            cleanup.callback(transformers_logging.enable_progress_bar)
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        yield


def _prepare(folder: Path, name: str, small: ModelConfig, axes: Axes, seed: int) -> Reference:
    """Have transformers save a random model in `folder`, and put its reference beside it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        stock.revealing_model(small.parsed).save_pretrained(folder)
        batch = random_batch(VOCAB_SIZE, axes.ranks // (axes.pp * axes.layout.cp_tp_size))
    try:
        HfCheckpoint.open(folder, small)
    except UserError as error:
        reason = str(error).replace(str(folder), f"{name}, as transformers saves it,")
        raise UserError(reason) from error
    try:
        reference = run_reference(folder, batch)
    except Exception as error:  # Any model's code runs here, and may fail in any way.
        raise RunStopped(
            f"transformers cannot run the shrunken {name}, so nothing was compared: {error!r}"
        ) from error
    torch.save(reference, folder / REFERENCE_FILE)
    return reference


def _judge(reference: Reference, by_rank: Sequence[Errors]) -> None:
    """Print the largest errors, or raise `RunStopped` with the first that is too large."""
    outputs = _worst([*reference.outputs, HEAD], [errors.outputs for errors in by_rank])
    gradients = _worst(reference.gradients, [errors.gradients for errors in by_rank])
    for kind, errors, tolerance, direction in (
        ("output", outputs, OUTPUT_TOLERANCE, "forward"),
        ("gradient", gradients, GRADIENT_TOLERANCE, "backward"),
    ):
        if differing := [name for name, error in errors.items() if error > tolerance]:
            first = differing[0]
            raise RunStopped(
                f"the {kind} of {first} is the first in the {direction} pass that differs from "
                f"transformers', by {errors[first]:.1e} of its norm, where rounding explains up to "
                f"{tolerance:.0e}; {len(differing)} of {len(errors)} {kind}s differ, so do not "
                "train this model under this layout"
            )
        print(f"All {len(errors)} {kind}s agree, to within {max(errors.values()):.1e} of the norm.")
    print("The trainer computes what transformers does.")


def _worst(names: Iterable[str], by_rank: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return each name's largest error on any rank. One that no rank has is infinitely wrong."""
    return {
        name: max((errors[name] for errors in by_rank if name in errors), default=math.inf)
        for name in names
    }
