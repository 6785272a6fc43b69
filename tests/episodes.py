"""These helpers run episodes against a policy whose replies a test writes."""

import asyncio
import functools
from types import SimpleNamespace

import numpy as np

from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.types import Score
from nemo_rl.generation.engine import Response
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.episode import ChatCodec, Episode, EpisodeSettings
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import Rollout, to_batch
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.rendering import chat_with, user

# Like Qwen3's, this has Hermes calls, and drops the reasoning before the last user message.
HERMES = (
    "{% set roles = messages | map(attribute='role') | list %}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.role }}:"
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0][7:] %}"
    "{% if m.role == 'assistant' and thought and 'user' not in roles[loop.index:] %}"
    "<think>{{ thought }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "</s>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
AGENT = {"agent": "agent.py:run"}
CLASS = {"class_path": "game.py:Game"}


@functools.cache
def codec_of(chat):
    return ChatCodec(chat, [chat.tokenizer.eos_token_id])


class ScriptedPolicy:
    """This gives `replies` in turn, as text or ids. No two tokens get one log-probability."""

    def __init__(self, chat, replies):
        self.chat = chat
        self.replies = iter(replies)
        self.sampled = []
        """This has each request with its response."""
        self._tokens_so_far = 0

    async def __call__(self, request):
        reply = next(self.replies)
        if isinstance(reply, str):
            reply = self.chat.tokenizer.encode(reply, add_special_tokens=False)
        tokens = np.array(reply[: request.max_new_tokens], np.int32)
        logprobs = -np.arange(len(tokens), dtype=np.float32) - self._tokens_so_far
        self._tokens_so_far += len(tokens)
        # A token's expert is the token itself, so that a test can see if the two are aligned.
        experts = np.concatenate([request.prompt, tokens[:-1]])[:, None, None]
        response = Response(tokens, logprobs, len(tokens) < len(reply), experts)
        self.sampled.append((request, response))
        for _ in range(len(tokens) % 3):  # Overlapping calls do not end in order.
            await asyncio.sleep(0)
        return response


def question(chat):
    (tokens,) = chat.encode([chat.render([user("q")], "")])
    return Prompt(np.array(tokens, np.int32), "q", "7", "mine", messages=[user("q")])


def start(template, replies, env=AGENT, prompt=None, max_turns=99, max_length=9999, chat=None):
    """Return a new episode, and its policy. Without a `prompt`, the user says "q"."""
    chat = chat or chat_with(template)
    settings = EpisodeSettings(OwnEnvConfig(**env), Sampling(), [0], max_turns, max_length)
    policy = ScriptedPolicy(chat, replies)
    return Episode(prompt or question(chat), settings, codec_of(chat), policy), policy


def rollout_of(episode):
    return Rollout(episode.prompt, episode.turns, "", Score(0.0), False, 0)


def samples_of(episode, policy):
    """Return the episode's training samples as text, with «» around the tokens that carry loss."""
    texts = []
    for tokens, loss_mask in zip(*to_batch([rollout_of(episode)]).samples(), strict=True):
        runs = np.split(tokens.numpy(), np.flatnonzero(np.diff(loss_mask.numpy())) + 1)
        decoded = [policy.chat.tokenizer.decode(run) for run in runs]
        texts.append("".join(f"«{it}»" if at % 2 else it for at, it in enumerate(decoded)))
    return texts


class Game:
    """This stands in for `Environments`. It gives `scores` in turn, and records its calls."""

    def __init__(self, *scores, resets=False, rewards=False, most_open=None):
        self._scores = iter(scores)
        self.calls = []
        self.resets = lambda _: resets
        self.has_rewards = lambda _: rewards
        self.most_open = lambda _: most_open
        self.reads_raw_text = lambda _: False

    async def open(self, prompt, conversation, alone):
        self.calls.append(("open", alone))
        return next(self._scores) if self.resets(prompt) else Score(0.0)

    async def step(self, prompt, conversation, reply):
        self.calls.append(("step", reply))
        return next(self._scores)

    async def finish(self, prompt, conversation, reason):
        self.calls.append(("finish", reason))
        return next(self._scores, Score(0.0))

    async def close(self, prompt, conversation):
        self.calls.append(("close",))

    async def score(self, prompt, replies, earned):
        self.judged = [[*prompt.messages, *reply.messages] for reply in replies]
        return earned or [Score(1.0)] * len(replies)


def collect(chat, replies, environments, env=CLASS, samples=1, max_turns=9, max_length=999):
    """Return the rollouts that a real collector makes of one prompt."""
    config = GRPORun(
        policy={"model_name": "unused", "max_total_sequence_length": max_length},
        data={"train": {"data_path": "unused", "env_name": "mine"}},
        env={"mine": env},
        grpo={"max_rollout_turns": max_turns, "val_period": 0},
    )
    policy = ScriptedPolicy(chat, replies)

    async def generate(routed):
        return [await policy(routed.request)]

    with background_loop() as loop:
        generator = SimpleNamespace(
            spec=SimpleNamespace(stop_token_ids=[chat.tokenizer.eos_token_id]),
            loop=loop,
            weights_version=0,
            unfinished_samples=lambda: [0],
            generate=generate,
            submit=lambda requests, seed: [generate(routed) for routed in requests],
        )
        request = RolloutRequest([question(chat)], samples, Sampling(), [0])
        return Collector(generator, environments, chat, config).start(request).wait(Timer())
