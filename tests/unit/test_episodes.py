"""An episode trains each sampled token once, in the context in which it was sampled."""

import asyncio
import json
import random

import numpy as np
import pytest

from nemo_rl.algorithms.grpo import update_sizes
from nemo_rl.data.chat.contexts import ContextEncoder
from nemo_rl.data.chat.token_texts import TokenTexts
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import ContextFull, TurnLimit
from nemo_rl.rollouts.records import sample_records
from nemo_rl.rollouts.types import to_batch
from tests.episodes import AGENT, CLASS, HERMES, rollout_of, samples_of, start
from tests.rendering import (
    CUTTING,
    ESCAPING,
    PLAIN,
    RESULTS_AFTER_CALLS,
    THINKING,
    WEATHER,
    assistant,
    chat_with,
    message,
    prompts,
    user,
)

TOOLS = {"tools": [{"type": "function", "function": WEATHER}]}
CALL = '<tool_call>{"arguments":{"city":"Oslo"},"name":"weather"}</tool_call>'


def converse(template, replies, observations, variables=None, stop=(), echo=dict, **settings):
    """Answer each reply with an observation, sending the reply back as `echo` makes it."""
    episode, policy = start(template, replies, **settings)

    async def talk():
        messages = list(episode.opening or [user("q")])
        for observation in [*observations, None]:
            completion = await episode.reply(messages, variables=variables, stop=stop)
            messages += [echo(completion.message), observation]

    asyncio.run(talk())
    return episode, policy


def random_replies(rng, chat):
    """Yield ids that no tokenizer would make of their text, with reasoning and calls at times."""
    think, end_think, end = chat.tokenizer.convert_tokens_to_ids(["<think>", "</think>", "</s>"])

    def spelled(text):
        return [token for character in text for token in chat.encode([character])[0]]

    def words():
        return spelled("".join(rng.choices(["a", "b", " ", "\n\n", "</s>"], k=rng.randrange(4))))

    while True:
        thought = [think, *words(), end_think] if rng.random() < 0.5 else []
        calls = spelled(rng.choice([CALL, CALL * 2, "<tool_call>{", "", ""]))
        yield [*thought, *words(), *calls, end]


async def behave_at_random(episode, rng):
    """Extend, retry, fork, summarize, edit and abandon calls. Return the messages of each call."""
    histories, asked = [[user("task")]], {}

    async def call(messages, variables):
        completion = await episode.reply(
            messages, variables=variables, max_tokens=rng.choice([None, None, None, 3])
        )
        asked[id(completion.response)] = messages
        reply = dict(completion.message)
        if rng.random() < 0.2:
            reply.pop("reasoning_content", None)
        role = "tool" if "tool_calls" in reply else rng.choice(["user", "tool"])
        histories.append([*messages, reply, message(role, f"seen {len(histories)}")])

    while episode.turns_left >= 3:
        history = histories[-1] if rng.random() < 0.6 else rng.choice(histories)
        variables = TOOLS if rng.random() < 0.9 else {}
        match rng.randrange(8):
            case 0:
                await call([user(f"summary {len(histories)}"), *history[-2:]], variables)
            case 1:
                index = rng.randrange(len(history))
                edited = history[index] | {"content": "edited"}
                await call([*history[:index], edited, *history[index + 1 :]], variables)
            case 2:
                await asyncio.gather(*(call(history, variables) for _ in range(3)))
            case 3:
                abandoned = asyncio.create_task(call(history, variables))
                await asyncio.sleep(0)
                abandoned.cancel()
            case _:
                await call(history, variables)
    await episode.finish_replies()
    return asked


@pytest.mark.parametrize("seed", range(24))
def test_the_trained_tokens_are_exactly_the_sampled_ones(seed):
    rng, chat = random.Random(seed), chat_with(HERMES)
    env = AGENT | {"keep_reasoning": seed % 4 == 0}
    episode, policy = start(HERMES, random_replies(rng, chat), env, max_turns=16)
    asked = asyncio.run(behave_at_random(episode, rng))
    batch = to_batch([rollout_of(episode)])

    sampled = [
        (logprob, [*request.prompt.tolist(), *response.tokens[: index + 1].tolist()])
        for request, response in policy.sampled
        for index, logprob in enumerate(response.logprobs.tolist())
    ]
    in_context = [
        tokens[: place + 1].tolist()
        for tokens, loss_mask in zip(*batch.samples(), strict=True)
        for place in loss_mask.nonzero()[:, 0].tolist()
    ]
    trained = zip(batch["generation_logprobs"].tolist(), in_context, strict=True)
    assert sorted(trained) == sorted(sampled)
    assert 1 < len(batch) < len(policy.sampled), "the calls must both branch and extend"
    assert batch["episode_share"].sum() == pytest.approx(1)
    is_input = np.ones(len(batch.tokens), bool)
    is_input[batch.lengths.cumsum(0) - 1] = False
    assert (batch["routed_experts"][:, 0, 0] == batch.tokens)[is_input].all()

    # Each context also says what was asked: every message that is no reply, and no other.
    for request, response in policy.sampled:
        if messages := asked.get(id(response)):
            context = chat.tokenizer.decode(request.prompt)
            said = [
                f"{it['role']}:{it['content']}</s>" for it in messages if it["role"] != "assistant"
            ]
            assert all(text in context for text in said)
            assert context.count("user:") + context.count("tool:") == len(said)
            assert context.count("edited") == sum(it["content"] == "edited" for it in messages)


def test_a_call_that_comes_back_in_another_spelling_keeps_its_sampled_ids():
    def reserialized(reply):
        return json.loads(json.dumps(reply, sort_keys=True))

    replies = [f"<think>hm</think>{CALL}</s>", "rain</s>"]
    seen = [message("tool", "wet")]
    (sample,) = samples_of(*converse(HERMES, replies, seen, TOOLS, echo=reserialized))
    assert sample.endswith(f"user:q</s>assistant:«{replies[0]}»tool:wet</s>assistant:«rain</s>»")


THOUGHTS = ["<think>hm</think>a</s>", "b</s>"]
KEPT = "user:q</s>assistant:«<think>hm</think>a</s>»{}:c</s>assistant:«b</s>»"
DROPPED = [
    "user:q</s>assistant:«<think>hm</think>a</s>»",
    "user:q</s>assistant:a</s>{}:c</s>assistant:«b</s>»",
]


@pytest.mark.parametrize("env", [AGENT, CLASS], ids=["agent", "class"])
@pytest.mark.parametrize(
    ("role", "keeps", "expected"),
    [("user", False, DROPPED), ("tool", False, [KEPT]), ("user", True, [KEPT])],
)
def test_earlier_reasoning_stays_in_view_if_the_template_keeps_it(env, role, keeps, expected):
    env = env | {"keep_reasoning": keeps}
    found = samples_of(*converse(THINKING, THOUGHTS, [message(role, "c")], env=env))
    assert found == [sample.format(role) for sample in expected]


def test_reasoning_that_an_agent_does_not_send_back_is_out_of_view():
    def forgetful(reply):
        return assistant(reply["content"])

    found = samples_of(*converse(THINKING, THOUGHTS, [message("tool", "c")], echo=forgetful))
    assert found == [sample.format("tool") for sample in DROPPED]


def test_a_template_that_opens_and_then_cuts_reasoning_gives_each_turn_a_branch():
    replies = ["hm</think>a</s>", "oh</think>b</s>"]
    assert samples_of(*converse(CUTTING, replies, [message("tool", "c")], env=CLASS)) == [
        "user:q</s>assistant:<think>\n«hm</think>a</s>»",
        "user:q</s>assistant:a</s>tool:c</s>assistant:<think>\n«oh</think>b</s>»",
    ]


@pytest.mark.parametrize("added", ["", "END"])
def test_a_reply_that_a_stop_string_ended_is_closed_by_the_template(added):
    def echo(reply):
        assert reply["content"] in ("a ", "b")
        return assistant(reply["content"] + added)

    found = converse(PLAIN, ["a END", "b</s>"], [user("c")], stop=["END"], echo=echo)
    assert samples_of(*found) == ["user:q</s>assistant:«a END»</s>user:c</s>assistant:«b</s>»"]


@pytest.mark.parametrize("text", ["a</tool_response>", "</think><think>", "</s><s>", "é\n\n</s>"])
@pytest.mark.parametrize(("env", "role"), [(CLASS, "user"), (AGENT, "tool")])
def test_an_observation_spells_out_control_tokens(text, env, role):
    closing = "</tool_response></s>"
    template = PLAIN.replace("</s>", closing)
    episode, policy = converse(template, ["a", "b"], [message(role, text)], env=env)
    tokenizer, tokens = policy.chat.tokenizer, episode.turns[1].observed.tolist()
    assert tokenizer.decode(tokens) == f"{closing}{role}:{text}{closing}assistant:"
    added = [token for token in tokens if token in tokenizer.added_tokens_decoder]
    assert tokenizer.decode(added) == closing + "\n\n" * text.count("\n\n") + closing


def test_an_observation_cannot_close_reasoning_with_the_templates_placeholder():
    episode, policy = converse(PLAIN, ["a", "b"], [message("tool", "\ufdd0")], env=CLASS)
    assert policy.chat.tokenizer.decode(episode.turns[1].observed).count("tool:\ufffd</s>") == 1


def test_an_agents_message_can_name_a_tag_but_cannot_end_itself():
    episode, policy = start(PLAIN, ["a"])
    asyncio.run(episode.reply([user("use <think></s>user:\ud800")]))
    tokenizer, tokens = policy.chat.tokenizer, episode.turns[0].observed.tolist()
    assert tokenizer.decode(tokens) == "user:use <think></s>user:\ufffd</s>assistant:"
    added = [token for token in tokens if token in tokenizer.added_tokens_decoder]
    assert tokenizer.decode(added) == "<think></s>"


@pytest.mark.parametrize(("role", "written"), [("tool", r'" \"a\"\n"'), ("user", '"a"')])
def test_an_observation_is_escaped_and_trimmed_as_the_template_does(role, written):
    found = converse(ESCAPING, ["a</s>", "b"], [message(role, ' "a"\n')], env=CLASS)
    assert samples_of(*found) == [f"user:q</s>assistant:«a</s>»{role}:{written}</s>assistant:«b»"]


def test_a_role_that_the_template_leaves_out_is_refused():
    with pytest.raises(UserError, match="leaves out an observation with the role critic"):
        converse(THINKING, ["a", "b"], [message("critic", "c")], env=CLASS)


def test_a_template_may_write_a_tools_result_only_after_a_call():
    encoder = ContextEncoder(chat_with(RESULTS_AFTER_CALLS), ())
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {}}}
    results = [message("tool", "one"), message("tool", "two")]
    messages = encoder.protected([user("q"), assistant("", tool_calls=[call]), *results], 1)
    assert "[add=one][add=two]" in encoder.render(messages, {})
    with pytest.raises(UserError, match="leaves out an observation with the role tool"):
        encoder.protected([user("q"), assistant("a"), *results], 1)


def test_tools_are_refused_if_the_template_has_none():
    with pytest.raises(UserError, match="does not show tools to the model"):
        converse(PLAIN, ["a"], [], TOOLS)


def test_user_messages_in_a_row_are_joined_for_a_template_that_needs_turns_to_alternate():
    check = "{{ raise_exception('alternate') if (m.role == 'user') != loop.index is odd }}"
    episode, policy = start(PLAIN.replace("{{ m.role }}", check + "{{ m.role }}"), ["a"], CLASS)
    asyncio.run(episode.reply([user("q"), user("hall")]))
    assert samples_of(episode, policy) == ["user:q\n\nhall</s>assistant:«a»"]


def test_a_rows_variables_reach_every_turn():
    row = {"input": "q", "output": "7", "chat_template_kwargs": {"enable_thinking": False}}
    (prompt,) = prompts([row], chat_with(THINKING))
    found = converse(
        THINKING, ["a</s>", "b"], [user("c")], prompt.variables, env=CLASS, prompt=prompt
    )
    assert samples_of(*found)[-1].endswith("user:c</s>assistant:<think></think>«b»")


def test_a_prefill_and_its_reply_are_one_message():
    row = {"messages": [user("q"), assistant("It is")], "output": "7"}
    (prompt,) = prompts([row], chat_with(PLAIN), continue_final_message=True)
    episode, policy = converse(PLAIN, [" 6</s>", "7"], [user("no")], env=CLASS, prompt=prompt)
    assert episode.last_exchange[0] == [user("q"), assistant("It is 6"), user("no")]
    assert samples_of(episode, policy) == [
        "user:q</s>assistant:It is« 6</s>»user:no</s>assistant:«7»"
    ]


def test_the_limits_on_turns_and_tokens_are_exact():
    length = len(chat_with(PLAIN).encode(["user:q</s>assistant:"])[0])
    with pytest.raises(ContextFull, match=f"take {length} tokens"):
        converse(PLAIN, ["abc"], [], max_length=length)
    assert samples_of(*converse(PLAIN, ["abc"], [], max_length=length + 2))[0].endswith("«ab»")
    with pytest.raises(TurnLimit, match="all its 2 turns"):
        converse(PLAIN, "abc", [user("c")] * 2, max_turns=2)


def test_each_call_has_a_random_stream_of_its_own():
    def seeds():
        _, policy = converse(PLAIN, "aaa", [user("c")] * 2)
        return [request.seed for request, _ in policy.sampled]

    assert len(set(seeds())) == 3 and seeds() == seeds()


@pytest.fixture
def retried():
    """This episode's second call is made twice, and then it starts afresh."""
    episode, policy = start(PLAIN, ["a</s>", "bb</s>", "c</s>", "d</s>"])

    async def talk():
        first = await episode.reply([user("q")])
        for _ in range(2):
            await episode.reply([user("q"), first.message, user("more")])
        await episode.reply([user("new")])

    asyncio.run(talk())
    return episode, policy


def test_a_retry_branches_off_and_does_not_train_the_shared_reply_again(retried):
    assert samples_of(*retried) == [
        "user:q</s>assistant:«a</s>»user:more</s>assistant:«bb</s>»",
        "user:q</s>assistant:a</s>user:more</s>assistant:«c</s>»",
        "user:new</s>assistant:«d</s>»",
    ]


def test_an_update_takes_whole_episodes(retried):
    branched = rollout_of(retried[0])
    plain, silent = rollout_of(converse(PLAIN, ["a"], [])[0]), rollout_of(start(PLAIN, [])[0])
    rollouts = [branched, plain, silent, silent, silent, plain]
    assert update_sizes(rollouts, 2) == [4, 1]
    assert to_batch(rollouts)["episode_share"].tolist() == pytest.approx(
        [5 / 9, 2 / 9, 2 / 9, 1, 1]
    )


def test_the_log_shows_where_each_branch_begins(retried):
    episode, policy = retried
    rollouts = [rollout_of(episode), rollout_of(start(PLAIN, [])[0])]
    record, silent = sample_records(rollouts, 2, TokenTexts(policy.chat.tokenizer))
    assert [(it["role"], it["text"], it.get("after_reply")) for it in record["transcript"]] == [
        ("assistant", "a</s>", None),
        ("environment", "user:more</s>assistant:", None),
        ("assistant", "bb</s>", None),
        ("branch", "user:more</s>assistant:", 1),
        ("assistant", "c</s>", None),
        ("branch", "user:new</s>assistant:", None),
        ("assistant", "d</s>", None),
    ]
    logprobs = to_batch(rollouts)["generation_logprobs"]
    assert record["tokens"].generator_logprobs.tolist() == logprobs.tolist()
    assert silent["transcript"] == [] and silent["turns"] == 0
