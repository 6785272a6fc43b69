"""This module has the rewards score a group's rollouts, be they single replies or episodes."""

import time
from collections.abc import Sequence

import numpy as np

from nemo_rl.data.chat.contexts import shared_length
from nemo_rl.data.chat.reasoning import ReplyDecoder
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.group import Environments
from nemo_rl.environments.types import Message, Reply, Score
from nemo_rl.rollouts.request import PendingRollouts
from nemo_rl.rollouts.tracebacks import TracebackLog
from nemo_rl.rollouts.types import Branch, Rollout, chain_to


class GroupScorer:
    """This shows rollouts to their environment's rewards, and logs the errors that those raise."""

    def __init__(
        self, environments: Environments, decoder: ReplyDecoder, tracebacks: TracebackLog
    ) -> None:
        self._environments = environments
        self._decoder = decoder
        self._tracebacks = tracebacks

    async def scores(
        self,
        pending: PendingRollouts,
        prompt: Prompt,
        replies: Sequence[Reply],
        earned: Sequence[Score] | None = None,
    ) -> list[Score]:
        """Score the `replies` to `prompt`, whose episodes may already have `earned` something."""
        scores = await self._environments.score(prompt, replies, earned)
        pending.last_score = time.perf_counter()
        for score in scores:
            self._tracebacks.show_if_new(score.traceback, prompt)
        return scores

    def as_reply(self, rollout: Rollout, text: str, messages: Sequence[Message]) -> Reply:
        """Return what a reward sees of a rollout, whose last reply is `text`."""
        turns = rollout.turns
        token_ids = completion_ids = turns[-1].reply.tokens.tolist()
        if len(turns) > 1:
            tokens = np.concatenate(Branch(chain_to(len(turns) - 1, turns), 0).parts)
            completion_ids = tokens[shared_length(tokens, turns[0].observed) :].tolist()
        reads_raw_text = self._environments.reads_raw_text(rollout.prompt)
        return Reply(
            text=text,
            raw_text=self._decoder.with_special_tokens(token_ids) if reads_raw_text else "",
            token_ids=token_ids,
            truncated=rollout.truncated,
            messages=messages,
            completion_ids=completion_ids,
        )
