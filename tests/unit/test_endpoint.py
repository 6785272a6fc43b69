"""The endpoint answers OpenAI's own client, from an episode whose replies the test writes."""

import asyncio
import json
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import pytest

from nemo_rl.cluster.event_loop import background_loop
from nemo_rl.rollouts.endpoint.server import MAX_BODY_BYTES, Endpoint
from tests.episodes import HERMES, samples_of, start
from tests.rendering import PLAIN, TOOLS, user

HELLO = [user("hi")]
CALL = '<tool_call>{"name": "weather", "arguments": {"city":"%s"}}</tool_call>'
PARIS, ROME = CALL % "Paris", CALL % "Róma"
NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def server():
    with background_loop() as loop, httpx.Client(trust_env=False) as http:
        endpoint = loop.call(Endpoint, "127.0.0.1")
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=endpoint.base_url, api_key="none", http_client=direct
        ) as client:
            yield SimpleNamespace(loop=loop, endpoint=endpoint, client=client, http=http)


@pytest.fixture
def serve(server):
    """Give a function that opens an episode with these replies, and returns ways to call it."""
    with ExitStack() as sessions:

        def opened(*replies, template=HERMES, **settings):
            episode, policy = start(template, replies, **settings)
            own = sessions.enter_context(ExitStack())
            session = server.loop.call(own.enter_context, server.endpoint.session(episode))
            client = server.client.with_options(api_key=session.api_key)

            def ask(messages=HELLO, model="policy", **options):
                return client.chat.completions.create(model=model, messages=messages, **options)

            def post(body):
                content = body if isinstance(body, bytes) else json.dumps(body)
                headers = {"Authorization": f"Bearer {session.api_key}"}
                url = f"{server.endpoint.base_url}/chat/completions"
                return server.http.post(url, content=content, headers=headers)

            return SimpleNamespace(
                ask=ask, post=post, end=own.close, client=client, episode=episode, policy=policy
            )

        yield opened


def results_of(message):
    return [
        {"role": "tool", "tool_call_id": call.id, "content": "mild"} for call in message.tool_calls
    ]


def test_a_reply_has_openai_s_shape_and_counts_its_tokens(serve):
    agent = serve("yes</s>")
    answer = agent.ask()
    openai.types.chat.ChatCompletion.model_validate(answer.model_dump(), strict=True)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == ("yes", "stop")
    ((request, _),) = agent.policy.sampled
    assert answer.usage.prompt_tokens == len(request.prompt)
    assert (answer.usage.completion_tokens, answer.usage.total_tokens) == (
        4,
        len(request.prompt) + 4,
    )


@pytest.mark.parametrize("streams", [False, True])
def test_a_reply_that_is_sent_back_continues_its_sampled_tokens(serve, streams):
    """The policy writes its calls with other spacing than the template does."""
    first = f"<think>hm</think>{PARIS}{ROME}</s>"
    agent = serve(first, "warm</s>")

    def choice_for(messages):
        if not streams:
            return agent.ask(messages, tools=TOOLS).choices[0]
        options = {"model": "policy", "messages": messages, "tools": TOOLS}
        with agent.client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    choice = choice_for(HELLO)
    message = choice.message
    assert choice.finish_reason == "tool_calls" and message.content is None
    assert message.reasoning_content == message.reasoning == "hm"
    arguments = [json.loads(call.function.arguments) for call in message.tool_calls]
    assert arguments == [{"city": "Paris"}, {"city": "Róma"}]
    assert len({call.id for call in message.tool_calls}) == 2
    last = choice_for([*HELLO, message.model_dump(), *results_of(message)])
    assert last.message.content == "warm"
    (sample,) = samples_of(agent.episode, agent.policy)
    assert sample.endswith(f"«{first}»tool:mild</s>tool:mild</s>assistant:«warm</s>»")


def test_the_async_client_streams_and_gets_usage_only_if_it_asks(serve, server):
    agent = serve("one</s>", "two</s>", "three</s>")

    async def calls():
        async with openai.AsyncOpenAI(
            base_url=server.endpoint.base_url,
            api_key=agent.client.api_key,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        ) as client:
            asked = {"model": "policy", "messages": HELLO}
            streams = []
            for options in ({"include_usage": True}, None):
                stream = client.chat.completions.create(
                    **asked, stream=True, stream_options=options
                )
                streams.append([chunk async for chunk in await stream])
            return *streams, await client.chat.completions.create(**asked)

    (*with_usage, usage), without_usage, whole = asyncio.run(calls())
    assert usage.choices == [] and usage.usage.completion_tokens == 4
    for chunks, text in ((with_usage, "one"), (without_usage, "two")):
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert not any(chunk.usage for chunk in chunks)
    assert whole.choices[0].message.content == "three"


def test_limits_and_stop_strings_reach_the_engine(serve):
    agent = serve("abcdef</s>", "abcdef</s>", "ab;")
    for limit in ("max_tokens", "max_completion_tokens"):
        (choice,) = agent.ask(**{limit: 3}).choices
        assert (choice.message.content, choice.finish_reason) == ("abc", "length")
    (choice,) = agent.ask(stop=";").choices
    assert (choice.message.content, choice.finish_reason) == ("ab", "stop")
    assert agent.policy.sampled[-1][0].stop == (";",)


def test_text_parts_a_developer_and_template_variables_reach_the_template(serve):
    agent = serve("ok</s>", template="{{ mood }}" + PLAIN)
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": "developer", "content": "be"}, {"role": "user", "content": parts}]
    agent.ask(messages, extra_body={"chat_template_kwargs": {"mood": "calm "}})
    expected = "calm system:be</s>user:a\nb</s>assistant:«ok</s>»"
    assert samples_of(agent.episode, agent.policy) == [expected]


def test_each_of_several_choices_is_a_turn(serve):
    agent = serve("a</s>", "bb</s>", "c</s>", max_turns=3)
    answer = agent.ask(n=2)
    assert [(it.index, it.message.content) for it in answer.choices] == [(0, "a"), (1, "bb")]
    assert answer.usage.completion_tokens == 5
    with pytest.raises(openai.BadRequestError, match="n=2 is more than the episode's 1 turns"):
        agent.ask(n=2)
    assert len(agent.episode.turns) == 2


@pytest.mark.parametrize(
    ("asked", "is_overridden"),
    [
        ({"temperature": 1, "top_p": 1, "top_k": -1, "presence_penalty": 0, "seed": None}, False),
        ({"user": "u", "store": False, "logprobs": False, "tools": None, "stop": None}, False),
        ({"temperature": 0}, True),
        ({"top_p": 0.9}, True),
        ({"top_k": 5}, True),
        ({"seed": 0}, True),
        ({"min_p": 0.1}, True),
        ({"frequency_penalty": 1}, True),
        ({"presence_penalty": 1}, True),
        ({"repetition_penalty": 1.1}, True),
        ({"logit_bias": {"3": 1}}, True),
    ],
)
def test_other_sampling_is_overridden_and_counted(serve, asked, is_overridden):
    agent = serve("ok</s>")
    agent.ask(extra_body=asked)
    assert agent.policy.sampled[0][0].sampling == agent.episode.sampling
    assert agent.episode.counts["sampling_overrides"] == is_overridden


def test_the_policy_answers_for_another_model_which_is_counted_and_warned_of_once(serve, caplog):
    agent = serve(*["ok</s>"] * 3)
    assert [agent.ask(model=name).model for name in ("policy", "gpt", "gpt")] == ["policy"] * 3
    assert agent.episode.counts["model_overrides"] == 2
    assert caplog.text.count("a model other than `policy`") == 1
    assert [model.id for model in agent.client.models.list()] == ["policy"]
    assert agent.client.models.retrieve("policy").id == "policy"


@pytest.mark.parametrize("choice", ["required", NAMED])
def test_a_reply_that_lacks_a_demanded_call_is_given_as_it_is_and_counted(serve, choice):
    agent = serve(f"{PARIS}</s>", "no</s>")
    assert agent.ask(tools=TOOLS, tool_choice=choice).choices[0].message.tool_calls
    assert agent.episode.counts["unmet_tool_choices"] == 0
    assert agent.ask(tools=TOOLS, tool_choice=choice).choices[0].message.content == "no"
    assert agent.episode.counts["unmet_tool_choices"] == 1


def test_an_agent_can_ask_for_no_call_or_for_one_at_most(serve):
    agent = serve(f"{PARIS}</s>", f"{PARIS}{ROME}</s>")
    assert agent.ask(tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None
    (call,) = agent.ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls
    assert "Paris" in call.function.arguments


def with_call(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"logprobs": True}, "logprobs is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported; ask"),
        ({"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        ({"temprature": 1}, "temprature is not supported"),
        ({"max_tokens": 0}, "max_tokens: Input should be greater than or equal to 1"),
        ({"stop": [""]}, "stop.0: String should have at least 1 character"),
        ({"messages": []}, "messages: List should have at least 1 item"),
        ({"messages": [{"role": "judge", "content": ""}]}, "messages.0.role: Input should be"),
        ({"messages": [user(3)]}, "messages.0.content: Input should be a valid string"),
        ({"messages": [user([{"type": "image_url"}])]}, "content.0 has the type 'image_url'"),
        ({"messages": [user("a") | {"audio": {"id": "a"}}]}, "messages.0.audio is not supported"),
        ({"messages": [user("\ud800")]}, "the body: Invalid JSON"),
        (with_call("{"), "messages.1.tool_calls.0.function.arguments: Value error, EOF"),
        (with_call('{"a": "\\ud800"}'), "function.arguments: Value error"),
        (with_call('{"a":' * 900 + "1" + "}" * 900), "recursion limit exceeded"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: Input should be 'function'"),
        ({"tool_choice": "required"}, "tool_choice asks for a tool that is not in tools"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs cannot set tools"),
        (b"[]", "the body: Input should be"),
        (b"[" * 100_000, "the body: Invalid JSON"),
        (b"\xff", "the body: Invalid JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honored_is_refused_by_name(serve, asked, message):
    agent = serve()
    answer = agent.post(asked if isinstance(asked, bytes) else {"messages": HELLO} | asked)
    error = answer.json()["error"]
    assert (answer.status_code, error["type"]) == (400, "invalid_request_error")
    assert message in error["message"]


def test_a_template_without_tools_refuses_them(serve):
    with pytest.raises(openai.BadRequestError, match="template"):
        serve(template=PLAIN).ask(tools=TOOLS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_context_and_the_turn_limit_are_errors_that_clients_know(serve, stream):
    agent = serve("ok</s>", max_turns=1, max_length=40)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 40 t") as raised:
        agent.ask([user("x" * 40)], stream=stream)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")
    agent.ask()
    with pytest.raises(openai.BadRequestError, match="max_turns") as raised:
        agent.ask(stream=stream)
    assert raised.value.code == "max_turns_exceeded"
    assert raised.value.request.headers["x-stainless-retry-count"] == "0"


def test_a_huge_body_and_other_routes_are_refused(serve):
    agent = serve()
    answer = agent.post(b" " * (MAX_BODY_BYTES + 1))
    assert (answer.status_code, answer.json()["error"]["code"]) == (413, "request_too_large")
    with pytest.raises(openai.NotFoundError, match="use the Chat Completions API"):
        agent.client.responses.create(model="policy", input="hi")


def test_a_key_reaches_only_its_own_episode_and_ends_with_it(serve, server):
    first, second = serve("one</s>"), serve("two</s>")
    assert second.ask().choices[0].message.content == "two" and not first.episode.turns
    first.end()
    for call in (first.ask, first.client.models.list, server.client.models.list):
        with pytest.raises(openai.AuthenticationError) as raised:
            call()
        assert raised.value.code == "invalid_api_key"
    assert server.http.get(f"{server.endpoint.base_url}/models").status_code == 401
    assert not first.episode.turns


def test_the_server_listens_only_on_its_host_and_closes_with_its_loop():
    def listening(port):
        sockets = psutil.Process().net_connections()
        return [it.laddr.ip for it in sockets if it.status == "LISTEN" and it.laddr.port == port]

    with background_loop() as loop:
        port = urlsplit(loop.call(Endpoint, "127.0.0.1").base_url).port
        assert listening(port) == ["127.0.0.1"]
    assert listening(port) == []
