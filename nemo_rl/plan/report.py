"""A plan as text, and the refusal of one that does not fit."""

from collections.abc import Iterator

from nemo_rl.errors import UserError
from nemo_rl.plan.estimate import Plan
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.suggestions import suggestions

_ROWS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "reference": "reference model",
    "gathered": "gathered weights",
    "activations": "activations",
    "engines": "vLLM",
    "overhead": "CUDA and NCCL",
    "total": "total",
}
_MOST_REMEDIES = 5


def describe(plan: Plan) -> str:
    facts = (f"{name + ':':<13}{text}" for name, text in _facts(plan))
    return "\n".join([*facts, "", *_table(plan)])


def refuse_unless_it_fits(plan: Plan, last_words: str = "") -> None:
    if not plan.problems:
        return
    ways = [
        " ".join(f"{key}={str(value).lower()}" for key, value in change.items())
        for change in suggestions(plan)[:_MOST_REMEDIES]
    ]
    advice = (
        "It would fit with any one of these lines of overrides:" + "\n  ".join(["", *ways])
        if ways
        else "Use more nodes with wider axes, larger cards, or a shorter max_total_sequence_length."
    )
    problems = "; ".join(plan.problems)
    raise UserError(f"the run does not fit on {plan.gpu.name}: {problems}. {advice}{last_words}")


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    policy, cluster, costs = plan.config.policy, plan.config.cluster, plan.model.costs
    layout, ranks = policy.layout, len(plan.config.policy_devices)
    replicas, tp = layout.dp_replicate_size, layout.tensor_parallel_size
    yield "Model", f"{policy.model_name}, {costs.parameters / 1e9:.2f}B parameters"
    if costs.tower.parameters:
        yield "Vision", f"{costs.tower.parameters / 1e9:.2f}B more, in a {plan.model.tower} tower"
    if lora := plan.model.lora:
        yield "LoRA", f"adapters of rank {lora.dim} on {len(lora.layers)} linear layers"
    gpu = f"{plan.gpu.name} of {plan.gpu.bytes / GIB:.1f} GiB"
    yield "Cluster", f"{cluster.num_nodes} node(s) x {cluster.gpus_per_node} {gpu}"
    yield (
        "Mesh",
        f"{ranks} rank(s) = {replicas} replicate x {ranks // replicas // layout.cp_tp_size} "
        f"shard x {layout.context_parallel_size} CP x {tp} TP"
        + (" with SP" if layout.sequence_parallel and tp > 1 else ""),
    )
    if (ep := layout.expert_parallel_size) > 1:
        each = plan.model.dimensions.experts // ep
        yield "Experts", f"{ep} EP x {ranks // replicas // ep} shard, {each} on each EP rank"
    padded = plan.share.head_rows * tp
    yield "Vocabulary", f"{costs.vocab_size:,} + {padded - costs.vocab_size:,} rows of padding"
    yield "Micro-batch", f"up to {plan.tokens:,} tokens, in {policy.precision}"
    if allocation := plan.allocation:
        fate = "asleep during training" if allocation.sleeps else "always awake"
        place = "each GPU" if policy.generation.colocated.enabled else "GPUs of their own"
        width = policy.generation.vllm_cfg.tensor_parallel_size
        yield "Generation", f"{allocation.engines} engine(s) on {place}, TP {width}, {fate}"
    if layout.cpu_offload:
        yield "Host memory", f"{sum(plan.state) / GIB:.1f} GiB for each rank"


def _table(plan: Plan) -> Iterator[str]:
    yield f"{'GiB on each GPU':<18}" + "".join(f"{name:>12}" for name in plan.phases)
    for field, label in _ROWS.items():
        sizes = (getattr(phase, field) for phase in plan.phases.values())
        yield f"{label:<18}" + "".join(f"{it / GIB:>12.1f}" if it else f"{'-':>12}" for it in sizes)
