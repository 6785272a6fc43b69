"""These helpers read the metrics that docs/reference/metrics.md promises."""

import re
from fnmatch import fnmatch

from tests.functional.command import ROOT

# The tests that run tools, agents, a user's loss, other models and speculation check these.
WITH_TOOLS = ("train/*tool_calls", "train/invalid_tool_arguments", "train/tool_errors")
WITH_AN_AGENT = ("train/*_overrides", "train/unmet_tool_choices")
WITH_AN_OWN_LOSS = ("train/entropy", "train/loss_fn/*")
IN_DISTILLATION = ("*/forward_kl", "*/reverse_kl", "*/sampled_kl", "*topk_mass")
IN_DISTILLATION += ("validation/entropy", "timing/train/teacher_*")
WITH_OPD = ("*/on_policy_distillation/*",)
IN_PPO = ("*/value*", "train/vf_clipfrac", "train/returns_mean", "train/explained_variance")
WITH_A_DRAFT = ("train/spec_*",)
WITH_A_TRAINED_DRAFT = ("train/mtp_loss",)


def documented_metrics():
    """Return the metrics in the first column of the page's tables. `*` stands for any name."""
    page = (ROOT / "docs/reference/metrics.md").read_text()
    first_cells = re.findall(r"(?m)^\| *(`(?!traces/)\w+/\w[^|]*)\|", page)  # Traces are files.
    names = re.findall(r"`([^`]+)`", "".join(first_cells))
    return {re.sub("NAME|KEY", "*", name) for name in names}


def matches(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)


def assert_documented_metrics_are_logged(patterns, line):
    names = {name for name in documented_metrics() if matches(name, patterns)}
    assert len(names) >= len(patterns) and names <= line.keys()
