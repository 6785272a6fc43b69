"""This module runs `nemo-rl audit`: it draws rows from each source, and audits their rewards."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from nemo_rl.checkpoint.hub import fetch
from nemo_rl.cluster.node import usable_cores
from nemo_rl.config.policy_gradient_run import PolicyGradientRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, load_prompts
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.source import Source
from nemo_rl.diagnostics.audit.findings import Finding, chance_of_a_guess, judge_trials
from nemo_rl.diagnostics.audit.probes import OWN_ANSWER, Answer
from nemo_rl.diagnostics.audit.report import describe, describe_time
from nemo_rl.diagnostics.audit.timing import step_groups, time_step
from nemo_rl.diagnostics.audit.trials import Row, best_template, run_trials, score_groups
from nemo_rl.environments.row_checks import check_rows
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.errors import RunStopped, UserError, did_you_mean
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.run.preflight import open_chat

_LEAST_PADDED_TOKENS = 2048


@dataclass(frozen=True)
class AuditOptions:
    """These are the command's options, which docs/reference/cli.md describes."""

    rows: int
    template: str | None
    column: str | None


def run_audit(config: PolicyGradientRun, options: AuditOptions) -> None:
    """Print a report on each source, and raise `RunStopped` if any of their rewards has a fault."""
    if options.template is not None and options.template.count("{}") != 1:
        raise UserError(
            f"--template {options.template!r} must hold exactly one {{}}, which stands for the "
            "answer, as in 'Result: {}'"
        )
    policy = config.policy
    folder = fetch(policy.model_name, "policy.model_name")
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    chat = open_chat(policy, folder, model)
    splits = load_prompts(config.data, chat, PromptLimits.of(config, model.text.vocab_size))
    drawn = [
        (title, source, _with_answers(prompts, options.column))
        for title, source, prompts in _draw_prompts(splits, options.rows, config.rollouts.seed)
    ]

    faults = []
    on_a_gpu = config.reward_models and config.cluster.device != "cpu" and torch.cuda.is_available()
    device = "cuda" if on_a_gpu else "cpu"
    for title, source, rows in drawn:
        print(f"--- {title}: {len(rows)} rows, scored by {source.config.environment} ---")
        spec = EnvironmentSpec.of(source.config.environment, config.env)
        if spec.agent and not spec.rewards:
            raise UserError(
                f"{spec.agent} scores its own episodes, and the audit tries only `rewards` and "
                "classes; to see what the agent pays, run nemo-rl eval"
            )
        with closing(Scorer(replace(spec, agent=None), usable_cores(), device)) as scorer:
            check_rows(source, scorer.needs())
            findings = _audit_rows(config, scorer, chat, rows, options.template)
        if fault := _fault(findings):
            faults.append(f"In {title}, {fault}.")
    if faults:
        raise RunStopped("\n".join(["the audit failed.", *faults]))
    print("The audit passed: no worthless reply scores as well as the right one, beyond chance.")


def _draw_prompts(
    splits: Sequence[Dataset[Prompt]], count: int, seed: int
) -> Iterator[tuple[str, Source[Prompt], list[Prompt]]]:
    """Yield each source once, with a title and up to `count` of its prompts drawn at random.

    They are not the first ones, since a file may be sorted by its answers.
    """
    generator = np.random.default_rng(seed)
    done: list[Source[Prompt]] = []
    for use, split in zip(("training", "validation"), splits, strict=True):
        for owner, source in enumerate(split.sources):
            if any(source is earlier for earlier in done):
                continue
            prompts, _ = split.take(
                generator.permutation(np.flatnonzero(split.owners == owner)), count
            )
            if prompts:
                done.append(source)
                yield f"{prompts[0].source} ({use})", source, prompts


def _with_answers(prompts: Sequence[Prompt], column: str | None) -> list[Row]:
    """Pair each prompt with its right answer, and leave out those that have none.

    The answer comes from `column` in a row that has it, and is otherwise the row's own.
    """
    values = [
        prompt.row.get(column, prompt.answer) if column else prompt.answer for prompt in prompts
    ]
    rows = [
        Row(prompt, answer)
        for prompt, value in zip(prompts, values, strict=True)
        if (answer := Answer.of(value))
    ]
    source = prompts[0].source
    columns = {str(name) for prompt in prompts for name in prompt.row}
    if column and columns and column not in columns:
        raise UserError(f"--column {column}: {source} has none; {did_you_mean(column, columns)}")
    if not rows:
        raise UserError(
            f"the rows of {source} have no answer, so there is no right reply to compare worthless "
            "ones with; give a few rows a column of good replies, and name it with --column"
        )
    return rows


def _audit_rows(
    config: PolicyGradientRun,
    scorer: Scorer,
    chat: ChatTokenizer,
    rows: Sequence[Row],
    template: str | None,
) -> list[Finding]:
    """Audit the rows of one source, and print each result as soon as it is known."""
    template = template or best_template(scorer, chat, rows)
    print(f"Answers are written as {template!r}.\n", flush=True)

    policy = config.policy
    longest_reply = policy.generation.max_new_tokens or policy.max_total_sequence_length
    trials = run_trials(scorer, chat, rows, template, max(longest_reply, _LEAST_PADDED_TOKENS))
    chance = chance_of_a_guess([row.answer for row in rows])
    findings = judge_trials(trials, chance)
    print(describe(findings, chance), flush=True)

    groups = step_groups(trials, config.rows_per_step, config.rollouts.num_generations_per_prompt)
    print(describe_time(time_step(partial(score_groups, scorer), groups)), end="\n\n", flush=True)
    return findings


def _fault(findings: Sequence[Finding]) -> str | None:
    """Say what is wrong with a source's reward, or return None if nothing is."""
    faulty = [finding.name for finding in findings if finding.is_fault]
    hint = "say how a right reply looks with --template or --column"
    if OWN_ANSWER in faulty:
        return f"the reward fails on the rows' own answers, or does not apply; fix it, or {hint}"
    if not faulty:
        return None
    fault = f"these replies score as well as the right one: {'; '.join(faulty)}"
    if "empty" in faulty:
        return f"{fault}. If the reward did not recognize the rows' own answers, {hint}"
    return fault
