"""This module defines a rollout, and turns rollouts into the batch that the policy trains on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from nemo_rl.batch.batch import Batch
from nemo_rl.batch.images import Image
from nemo_rl.config.data import NO_REWARD
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.types import Score
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Response

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    """A turn is one reply of the policy, with the tokens that led to it."""

    observed: np.ndarray
    """These tokens came between the parent's reply and this one, or are the whole context."""
    reply: Response
    reward: float | None = None
    """In a conversation with a class, this is what the class gave for this turn."""
    parent: int | None = None
    """This is the index of the earlier turn that this one continues, if there is one."""
    images: Sequence[Image] = ()
    """These are the images in the whole context."""


class Branch(NamedTuple):
    """A branch is a chain of turns, each of which continues the last. It is one training sample."""

    turns: list[Turn]
    inherited: int
    """So many turns at its start belong to an earlier branch, and carry no loss in this one."""

    @property
    def own_turns(self) -> list[Turn]:
        return self.turns[self.inherited :]

    @property
    def parts(self) -> list[np.ndarray]:
        """These are its tokens: what each turn observed, and then what it sampled."""
        return [part for turn in self.turns for part in (turn.observed, turn.reply.tokens)]

    @property
    def length(self) -> int:
        return sum(map(len, self.parts))


def branches_of(turns: Sequence[Turn]) -> list[Branch]:
    """Arrange an episode's turns in as few branches as possible, so that each is in one as its own.

    A turn goes on its parent's branch, unless another turn has already continued from there.
    """
    branches: list[Branch] = []
    ending_at: dict[int | None, Branch] = {}
    for index, turn in enumerate(turns):
        branch = ending_at.pop(turn.parent, None)
        if branch is None:
            ancestors = chain_to(turn.parent, turns)
            branch = Branch(ancestors, len(ancestors))
            branches.append(branch)
        branch.turns.append(turn)
        ending_at[index] = branch
    return branches


def chain_to(index: int | None, turns: Sequence[Turn]) -> list[Turn]:
    """Return the turn at `index` with all that it continues, the earliest first."""
    chain = []
    while index is not None:
        chain.append(turns[index])
        index = turns[index].parent
    return chain[::-1]


@dataclass(frozen=True)
class Rollout:
    """A rollout is one finished episode: a prompt, the policy's replies and their score."""

    prompt: Prompt
    turns: Sequence[Turn]
    """There are none if the episode failed before the policy was asked. It is then unscored."""
    text: str
    """This is the text of the replies and observations, as `ReplyDecoder.decode` gives it.

    It has no special tokens, except for reasoning tags.
    """
    score: Score
    """The score's reward is the sum over the turns, or 0 if the scoring of a turn failed."""
    truncated: bool
    """It is true if a limit on length cut a reply off, or left no room for the next."""
    version: int
    """This is the version of the policy's weights when the rollout began."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """These count events of the episode, such as `tool_calls`."""

    @property
    def has_reward(self) -> bool:
        """It is false if nothing scores the replies of the prompt's source. The score is then 0."""
        return self.prompt.env_name != NO_REWARD

    @cached_property
    def branches(self) -> list[Branch]:
        return branches_of(self.turns)

    @property
    def first_context(self) -> tuple[np.ndarray, Sequence[Image]]:
        """These are the tokens and images before the first reply, or else the prompt's."""
        if self.turns:
            return self.turns[0].observed, self.turns[0].images
        return self.prompt.tokens, self.prompt.images

    @property
    def replies(self) -> list[Response]:
        """These are the replies in the order in which a batch has them: branch by branch."""
        return [turn.reply for branch in self.branches for turn in branch.own_turns]

    @property
    def sampled_tokens(self) -> int:
        return sum(len(turn.reply.tokens) for turn in self.turns)

    @property
    def total_tokens(self) -> int:
        """This counts the tokens of all branches, which is what the trainer has to read."""
        return sum(branch.length for branch in self.branches)


def report_errors(rollouts: Sequence[Rollout]) -> None:
    """Warn if the reward failed on some of `rollouts`, or applies to none of them.

    If it failed on all, stop the run.
    """
    rollouts = [rollout for rollout in rollouts if rollout.has_reward]
    if not rollouts:
        return
    failed = [rollout for rollout in rollouts if rollout.score.error]
    errors = [f"{rollout.score.error} ({rollout.prompt.where})" for rollout in failed]
    if len(errors) == len(rollouts):
        raise RunStopped(f"the reward failed on all {len(errors)} samples; the first: {errors[0]}")
    if errors:
        message = "The reward failed on %d of %d samples, which score 0; the first: %s"
        log.warning(message, len(errors), len(rollouts), errors[0])
    if all(rollout.score.unscored for rollout in rollouts):
        message = "Every reward returned None for all %d samples, so none counts; the first: %s"
        log.warning(message, len(rollouts), rollouts[0].prompt.where)


def to_batch(rollouts: Sequence[Rollout]) -> Batch:
    """Make each branch one sample, in which only the tokens that it sampled itself carry loss.

    The batch has the column `generation_logprobs`, and `routed_experts` if the engine gave them. If
    any rollout has several branches, `episode_share` is each sample's share of its rollout's
    targets.
    """
    branches = [branch for rollout in rollouts for branch in rollout.branches]
    samples, loss_masks = zip(*map(_tokens_and_loss_mask, branches), strict=True)
    batch = Batch.from_samples(samples, loss_masks, [branch.turns[0].images for branch in branches])
    replies = [reply for rollout in rollouts for reply in rollout.replies]
    logprobs = torch.from_numpy(np.concatenate([reply.logprobs for reply in replies]))
    batch = batch.with_columns("target", generation_logprobs=logprobs)
    if any(len(rollout.branches) > 1 for rollout in rollouts):
        totals = for_each_branch(rollouts, torch.tensor([it.sampled_tokens for it in rollouts]))
        batch = batch.with_columns("sample", episode_share=batch.target_counts / totals)
    if replies[0].experts is not None:
        batch = batch.with_columns("token", routed_experts=_routed_experts(branches))
    return batch


def targets_in_turn_order(rollouts: Sequence[Rollout]) -> torch.Tensor:
    """Return the indices [targets] that put a batch's targets in the order of each rollout's turns.

    A batch has them branch by branch, which differs only if a later turn went back to a branch.
    """
    indices, start = [], 0
    for rollout in rollouts:
        of_reply = {}
        for reply in rollout.replies:
            of_reply[id(reply)] = torch.arange(start, start + len(reply.tokens))
            start += len(reply.tokens)
        indices += [of_reply[id(turn.reply)] for turn in rollout.turns]
    return torch.cat(indices)


def for_each_branch(rollouts: Sequence[Rollout], per_rollout: torch.Tensor) -> torch.Tensor:
    """Repeat each rollout's value for each of its samples in a batch: [rollouts] to [samples]."""
    return per_rollout.repeat_interleave(torch.tensor([len(it.branches) for it in rollouts]))


def _tokens_and_loss_mask(branch: Branch) -> tuple[torch.Tensor, torch.Tensor]:
    parts = branch.parts
    carries_loss = np.zeros(len(parts), bool)
    carries_loss[2 * branch.inherited + 1 :: 2] = True
    loss_mask = np.repeat(carries_loss, [len(part) for part in parts])
    return torch.from_numpy(np.concatenate(parts)), torch.from_numpy(loss_mask)


def _routed_experts(branches: Sequence[Branch]) -> torch.Tensor:
    """Return the experts that the engine chose for each token: [tokens, routed layers, top_k].

    The engine reports experts for the whole conversation in every turn. Each token keeps those of
    the earliest turn that reported it.
    """
    parts = []
    for branch in branches:
        known = 0
        for turn in branch.turns:
            assert turn.reply.experts is not None
            parts.append(turn.reply.experts[known:])
            known = len(turn.reply.experts)
        # The last token is never an input, so its entry is only a placeholder.
        parts.append(parts[-1][-1:])
    return torch.from_numpy(np.concatenate(parts))
