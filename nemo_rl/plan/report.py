"""This module formats a plan as text, and refuses a run that does not fit."""

from collections.abc import Iterator

from nemo_rl.errors import UserError
from nemo_rl.parallel.layout import Layout
from nemo_rl.plan.choose import AXES, HEADROOM, Change, Choice, Chooser
from nemo_rl.plan.estimate import Plan
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.step_time import MicroBatches
from nemo_rl.plan.suggestions import suggestions
from nemo_rl.policy.launch_cost import pipeline_of

_ROW_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer",
    "reference": "reference model",
    "side_models": "",  # This row has their names, and is left out if there are none.
    "reward_models": "reward models",
    "gathered": "gathered weights",
    "activations": "activations",
    "engines": "vLLM",
    "overhead": "CUDA and NCCL",
    "total": "total",
}
_HOST_LABELS = {
    "saving": "checkpoint copy",
    "cpu_offload": "CPU offload",
    "rollouts": "rollout offload",
    "processes": "processes",
    "total": "total",
}
BLOCKING_SAVES = "Training waits for each save, as a node has no room for a background save's copy."


def describe(plan: Plan) -> str:
    """Return the plan as text: the model and its layout, and tables of GPU and host memory."""
    facts = (f"{name + ':':<13}{text}" for name, text in _facts(plan))
    return "\n".join([*facts, "", *_table(plan), "", *_host_table(plan)])


def describe_ranking(chooser: Chooser, ranked: list[Choice]) -> str:
    """Return a table of the `ranked` layouts and the config's own, and what its times assume."""
    rows = [(str(place), choice) for place, choice in enumerate(ranked, 1)]
    if own := chooser.choice({}):
        rows.append(("yours", own))
    table = [["", *AXES.values(), "GiB", "seconds", "transfers", "bubble"]]
    for label, (_, plan, time) in rows:
        sizes = (getattr(plan.config.policy.layout, key) for key in AXES)
        axes = ["yes" if size is True else str(size or "no") for size in sizes]
        memory = f"{plan.phases['training'].total / GIB:.1f}"
        shares = (f"{seconds / time.total:.0%}" for seconds in (time.transfers, time.bubble))
        table.append([label, *axes, memory, f"{time.total:.2f}", *shares])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in table]

    policy, timer = chooser.config.policy, chooser.timer(chooser.config)
    speeds, best = timer.speeds, _as_overrides(ranked[0].change)
    return "\n".join(
        [
            *lines,
            "",
            f"The seconds are predicted for one update on "
            f"{policy.samples_per_row * policy.train_global_batch_size:,} "
            f"samples of {policy.max_total_sequence_length:,} tokens, on {speeds.name}s.",
            f"Assumed, not measured: {speeds.link / 1e9:g} GB/s within {timer.linked} GPU(s), "
            f"{speeds.network / 1e9:g} GB/s over the network, and {speeds.host / 1e9:g} GB/s to "
            "the host.",
            f"Layouts that leave less than {HEADROOM:.0%} of a GPU free rank last.",
            "",
            f"For the first, add these overrides:\n  {best}" if best else "Yours is the first.",
        ]
    )


def refuse_unless_it_fits(plan: Plan, postscript: str = "") -> None:
    """Refuse a plan that has problems. The error suggests overrides that fit, if any are found."""
    if not plan.problems:
        return
    lines = [_as_overrides(change) for change in suggestions(plan)]
    if lines:
        advice = "\n  ".join(["It would fit with any one of these lines of overrides:", *lines])
    elif plan.config.cluster.emulate_gpus:
        advice = "Emulated GPUs share one card's memory, so emulate fewer, or use a smaller model."
    else:
        advice = (
            "Use more nodes with wider axes, larger GPUs, or a shorter max_total_sequence_length."
        )
    problems = "; ".join(plan.problems)
    raise UserError(f"the run does not fit on {plan.gpu.name}: {problems}. {advice}{postscript}")


def _as_overrides(change: Change) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in change.items())


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line above the table."""
    policy = plan.config.policy
    cluster = plan.config.cluster
    costs = plan.model.costs
    layout = policy.layout
    ranks = len(plan.config.policy_devices)
    stages, replicas = layout.pipeline_parallel_size, layout.dp_replicate_size
    shards = ranks // stages // replicas
    tp = layout.tensor_parallel_size
    ep = layout.expert_parallel_size
    part = "" if plan.model.text is plan.model.parsed else " in its text model"
    yield "Model", f"{policy.model_name}, {costs.parameters / 1e9:.2f}B parameters{part}"
    if costs.tower.parameters:
        yield "Vision", f"{costs.tower.parameters / 1e9:.2f}B more, in a {plan.model.tower} tower"
    if lora := plan.model.lora:
        experts = f" and {len(lora.experts)} stacks of experts" if lora.experts else ""
        yield "LoRA", f"adapters of rank {lora.dim} on {len(lora.layers)} linear layers{experts}"
    gpu = f"{plan.gpu.name} of {plan.gpu.bytes / GIB:.1f} GiB"
    yield "Cluster", f"{cluster.num_nodes} node(s) x {cluster.gpus_per_node} {gpu}"
    yield "Mesh", _mesh(layout, ranks)
    if ep > 1:
        each = plan.model.dimensions.experts // ep
        yield "Experts", f"{ep} EP x {shards // ep} shard, {each} on each EP rank"
    if stages > 1:
        yield from _pipeline_facts(plan)
    if padded := plan.parameter_counts[-1].head_rows * tp:  # A score head has no vocabulary.
        yield "Vocabulary", f"{costs.vocab_size:,} + {padded - costs.vocab_size:,} rows of padding"
    yield "Micro-batch", f"up to {plan.tokens:,} tokens, in {policy.precision}"
    for side, tokens in plan.side_models:
        size = f"{side.model.costs.parameters / 1e9:.2f}B parameters"
        yield side.name.capitalize(), f"{side.config.model_name}, {size}"
        yield "  its mesh", _mesh(side.config.layout, ranks)
        yield "  its batch", f"up to {tokens:,} tokens, in {side.config.precision}"
    if allocation := plan.allocation:
        sleep = "asleep during training" if allocation.sleeps else "always awake"
        place = "each GPU" if policy.generation.colocated.enabled else "GPUs of their own"
        width = policy.generation.vllm_cfg.tensor_parallel_size
        yield "Generation", f"{allocation.engines} engine(s) on {place}, TP {width}, {sleep}"


def _mesh(layout: Layout, ranks: int) -> str:
    stages, replicas = layout.pipeline_parallel_size, layout.dp_replicate_size
    tp = layout.tensor_parallel_size
    return (
        f"{ranks} rank(s) = {f'{stages} PP x ' if stages > 1 else ''}{replicas} replicate x "
        f"{ranks // stages // replicas // layout.cp_tp_size} "
        f"shard x {layout.context_parallel_size} CP x {tp} TP"
        + (" with SP" if layout.sequence_parallel and tp > 1 else "")
    )


def _pipeline_facts(plan: Plan) -> Iterator[tuple[str, str]]:
    policy = plan.config.policy
    blocks = ", ".join(str(len(stage.block_numbers)) for stage in plan.parameter_counts)
    parts = policy.layout.virtual_pipeline_parallel_size
    yield "Stages", f"{blocks} blocks" + (f", in {parts} parts each" if parts > 1 else "")
    peaks = ", ".join(f"{peak / GIB:.1f}" for peak in plan.stage_peaks)
    yield "Training", f"{peaks} GiB; the table has stage {plan.fullest_stage}, the fullest"
    pipeline = pipeline_of(policy, policy.layout, plan.model.costs, plan.model.dimensions.blocks)
    ranks = len(plan.config.policy_devices)
    batches = MicroBatches.of(policy, policy.layout, ranks, plan.tokens, pipeline)
    waiting = batches.waiting(policy.layout)
    yield (
        "Bubble",
        f"{waiting / (batches.number + waiting):.0%} of an update, if it has {batches.number} "
        f"micro-batch(es) of {batches.tokens:,.0f} tokens",
    )


def _table(plan: Plan) -> Iterator[str]:
    yield f"{'GiB on each GPU':<18}" + "".join(f"{name:>12}" for name in plan.phases)
    frozen = [side.name for side, _ in plan.side_models if side.stages[0].only_predicts]
    for field, label in (_ROW_LABELS | {"side_models": " and ".join(frozen)}).items():
        if not label or (field == "reward_models" and not plan.config.reward_models):
            continue
        sizes = (getattr(phase, field) for phase in plan.phases.values())
        cells = (f"{size / GIB:.1f}" if size else "-" for size in sizes)
        yield f"{label:<18}" + "".join(f"{cell:>12}" for cell in cells)


def _host_table(plan: Plan) -> Iterator[str]:
    yield f"{'GiB on each node':<18}{'host':>12}"
    sizes = {label: getattr(plan.host, field) for field, label in _HOST_LABELS.items()}
    for label, size in sizes.items():
        yield f"{label:<18}{f'{size / GIB:.1f}' if size else '-':>12}"
    if plan.gpu.host_bytes:
        yield f"{'available':<18}{plan.gpu.host_bytes / GIB:>12.1f}"
    else:
        yield "To check that against your nodes, set cluster.host_memory_gib."
    if plan.must_block_for_saves:
        yield BLOCKING_SAVES
