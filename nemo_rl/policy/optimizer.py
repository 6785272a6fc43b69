"""This module builds the optimizer and its learning-rate schedule from their dotted names."""

import importlib.util
import pkgutil
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from pydantic import ValidationError
from torch.optim import Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from nemo_rl.config.muon import MUON, MuonSettings
from nemo_rl.config.policy import OptimizerConfig, PolicyConfig, SchedulerEntry
from nemo_rl.errors import UserError, did_you_mean
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.parallel.fsdp import reshard
from nemo_rl.parallel.gradients import parameter_groups
from nemo_rl.policy.muon import Muon

_NOT_ELEMENTWISE = ("Adafactor", "LBFGS", "Muon")
# In torch 2.14, these step with in-place operations that a DTensor refuses.
_FAIL_UNDER_FSDP = (torch.optim.Adafactor, torch.optim.Rprop)


def optimizer_for(
    model: CausalLM, config: OptimizerConfig, freezes_routers: bool = False
) -> Optimizer:
    """Build the configured optimizer for a parallelized model. All its ranks must call this.

    If it `freezes_routers`, they get no weight decay, and the caller must `zero_router_gradients`
    before each step.
    """
    if config.name == MUON:
        return Muon(model, muon_settings(config))
    by_mesh = parameter_groups(model)
    undecayed = set(_router_weights(model) if freezes_routers else ())
    if not config.decay_norms_and_biases:
        named = model.named_parameters()
        undecayed |= {weight for name, weight in named if weight.ndim == 1 or name.endswith("bias")}
    groups: list[dict[str, Any]] = []
    for weights in (group["params"] for group in by_mesh):
        groups.append({"params": [weight for weight in weights if weight not in undecayed]})
        exempt = [weight for weight in weights if weight in undecayed]
        groups.append({"params": exempt, "weight_decay": 0.0})
    return build_optimizer([group for group in groups if group["params"]], config)


def zero_router_gradients(model: CausalLM) -> None:
    """Keep the routers out of the gradient's norm and of the next step.

    They stay in the optimizer, so that a checkpoint is the same whether or not they are frozen.
    """
    reshard(model)
    for weight in _router_weights(model):
        if weight.grad is not None:
            weight.grad.zero_()


def _router_weights(model: CausalLM) -> list[torch.nn.Parameter]:
    return [weight for router in model.routers for weight in router.parameters()]


def muon_settings(config: OptimizerConfig) -> MuonSettings:
    """Return Muon's kwargs with their defaults, or refuse them."""
    if unknown := config.kwargs.keys() - MuonSettings.model_fields.keys():
        name, known = min(unknown), MuonSettings.model_fields
        raise UserError(f"muon has no policy.optimizer.kwargs.{name}; {did_you_mean(name, known)}")
    try:
        return MuonSettings(**config.kwargs)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, ("policy.optimizer.kwargs", *first["loc"])))
        raise UserError(f"{key}: {first['msg'].removeprefix('Value error, ')}") from error


def build_optimizer(parameters: Iterable[Any], config: OptimizerConfig) -> Optimizer:
    """Build the configured optimizer, and refuse an unknown name or kwargs that its class rejects.

    Adam and its subclasses get `fused=True`, unless the kwargs set `fused` or turn on `foreach`.
    """
    kwargs = dict(config.kwargs)
    if issubclass(_resolve(config.name, Optimizer), Adam) and not kwargs.get("foreach"):
        kwargs.setdefault("fused", True)
    optimizer: Optimizer = _build(config.name, Optimizer, list(parameters), kwargs)
    return optimizer


class Schedule:
    """A schedule sets the optimizer's learning rate, and moves it on once for each step.

    It needs no checkpoint, since a resumed run advances a new schedule to its step.

    `entries` is `policy.scheduler`. If it lists several schedulers, they run one after another, and
    its last entry holds the `milestones`: the steps at which the next scheduler takes over. With no
    entries the rate is constant.
    """

    def __init__(self, optimizer: Optimizer, entries: list[SchedulerEntry] | None) -> None:
        schedulers = [
            _build(entry.name, LRScheduler, optimizer, entry.kwargs)
            for entry in entries or []
            if entry.name
        ]
        if entries and len(schedulers) > 1:
            try:
                schedulers = [SequentialLR(optimizer, schedulers, entries[-1].milestones or [])]
            except ValueError as error:
                raise UserError(f"policy.scheduler fails to chain its entries: {error}") from error
        self._schedulers = schedulers

    def advance(self, steps: int = 1) -> None:
        """Move the learning rate on by `steps` steps."""
        # torch warns if a scheduler steps before the optimizer has. That happens on a resume, and
        # when the first update is skipped.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for scheduler in self._schedulers:
                for _ in range(steps):
                    scheduler.step()


_MOMENTS: dict[str, int] = {}  # A search for a layout asks thousands of times.


def moments(config: OptimizerConfig) -> int:
    """Return how many elements of state the optimizer keeps for each element of a weight.

    One of torch's optimizers is measured by a trial step, and refused if that fails. Only state of
    the weight's own shape counts. Any other optimizer is assumed to keep two, as Adam does. Muon
    keeps only one for a hidden matrix, which the caller must allow for.
    """
    if not config.name.startswith("torch."):
        return 2
    key = f"{config.name} {config.kwargs}"
    if key not in _MOMENTS:
        weight = torch.zeros(64, 64)
        entries = _after_a_step([weight], config).state[weight].values()
        _MOMENTS[key] = sum(getattr(entry, "shape", None) == weight.shape for entry in entries)
    return _MOMENTS[key]


def check_installed(config: OptimizerConfig) -> None:
    """Refuse an optimizer whose package is not installed, without importing that package."""
    if config.name == MUON:
        return
    if config.name.lower() == MUON:
        raise UserError(f"policy.optimizer.name={config.name} is unknown; did you mean {MUON}?")
    package = config.name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise UserError(f"policy.optimizer.name={config.name}: {package} is not installed")


def check_optimizer(config: PolicyConfig) -> None:
    """Refuse optimizer or scheduler settings that fail a short trial on small parameters.

    The trial builds both, and steps each once. Only the workers import an optimizer from outside
    torch, so such an optimizer is not tried, and the trial uses the default one in its place. Under
    TP or EP, a class named Adafactor, LBFGS or Muon is also refused, since those need whole
    matrices. Our own `muon` gathers them, and so is not.
    """
    optimizer = config.optimizer
    layout = config.dtensor_cfg
    splits_weights = layout.tensor_parallel_size * layout.expert_parallel_size > 1
    trains_only_matrices = layout.lora_cfg.enabled and not layout.lora_cfg.adapts_experts
    if optimizer.name == MUON:
        muon_settings(optimizer)
    elif optimizer.name == "torch.optim.Muon" and (splits_weights or not trains_only_matrices):
        raise UserError(
            "policy.optimizer.name=torch.optim.Muon can train only LoRA's adapters on linear "
            "layers, without tensor or expert parallelism; set policy.optimizer.name=muon, which "
            "has no such limits"
        )
    elif splits_weights and optimizer.name.rpartition(".")[2] in _NOT_ELEMENTWISE:
        raise UserError(
            f"policy.optimizer.name={optimizer.name} needs whole matrices, which tensor and expert "
            "parallelism cut; use an optimizer that treats each element alone, such as AdamW"
        )
    if not optimizer.name.startswith("torch."):
        optimizer = OptimizerConfig()
    if _resolve(optimizer.name, Optimizer) in _FAIL_UNDER_FSDP:
        raise UserError(
            f"policy.optimizer.name={optimizer.name} cannot update weights that FSDP holds, even "
            "on one device; use another optimizer, such as torch.optim.AdamW"
        )
    weights = [torch.zeros(2, 2)]
    if not layout.lora_cfg.enabled:
        weights.append(torch.zeros(2))  # A model has vectors too, but its adapters have none.
    schedule = Schedule(_after_a_step(weights, optimizer), config.scheduler)
    try:
        schedule.advance()
    except Exception as error:  # Bad kwargs may cause any error.
        raise UserError(f"policy.scheduler fails on its first tick: {error!r}") from error


def _after_a_step(weights: list[torch.Tensor], config: OptimizerConfig) -> Optimizer:
    """Return an optimizer of `weights` that has taken a trial step, or refuse it if that fails."""
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    # This trial step is on the CPU, and `capturable` works only on a GPU.
    kwargs = {name: value for name, value in config.kwargs.items() if name != "capturable"}
    optimizer = build_optimizer(weights, config.model_copy(update={"kwargs": kwargs}))
    try:
        optimizer.step()
    except Exception as error:  # Bad kwargs may cause any error.
        raise UserError(f"{config.name} cannot take a plain step: {error}") from error
    return optimizer


def _resolve(name: str, base: type) -> type:
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"cannot import {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} is not a subclass of torch's {base.__name__}")
    return found


def _build(name: str, base: type, subject: object, kwargs: dict[str, Any]) -> Any:
    constructor = _resolve(name, base)
    try:
        return constructor(subject, **kwargs)
    except torch.OutOfMemoryError:
        raise  # Some optimizers allocate their state here, and the kwargs are not at fault.
    except Exception as error:  # The user names the class, and it may refuse with any error.
        raise UserError(f"{name} refuses the kwargs {kwargs}: {error}") from error
