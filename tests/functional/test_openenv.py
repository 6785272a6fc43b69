"""These tests play OpenEnv servers: an imitation, and in the slow tier the real package."""

import asyncio
import json
import socket

import pytest

from nemo_rl.config.env import EnvConfig
from nemo_rl.environments import End, Observation
from nemo_rl.environments.openenv.environment import OpenEnv
from nemo_rl.environments.openenv.texts import ActionFormat, NoAction, observation_text
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.errors import UserError
from tests.ecosystem import mock_openenv, real_openenv
from tests.functional.command import metrics, read_lines
from tests.functional.launching import IN_PROCESS, grpo, slow


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with real_openenv(tmp_path_factory.mktemp("openenv")) as url:
        yield url


@pytest.fixture(scope="module")
def mock():
    with mock_openenv() as url:
        yield url


@pytest.fixture(params=["mock", slow("real")])
def words(request):
    return f"{request.getfixturevalue(request.param)}/words"


def spec_of(url, own=None, **settings):
    config = EnvConfig(game={"openenv": {"url": url, **settings}, **(own or {})})
    return EnvironmentSpec.of("game", config)


def instance(spec, seed=4, **changes):
    return OpenEnv(row={"seed": seed}, **spec.environment_class.kwargs | changes)


def play(environment, *replies):
    async def turns():
        try:
            return [await environment.reset(), *[await environment.step(it) for it in replies]]
        finally:
            await environment.close()

    return asyncio.run(turns())


def test_a_reply_is_the_one_text_field_and_a_rejected_action_is_an_observation(words):
    spec = spec_of(words, reset_kwargs={"prefix": "add", "seed": 0}, invalid_action_reward=-2)
    assert play(instance(spec, seed="4"), '{"word": "5"}', "illegal", "<think>6?</think> 5") == [
        "add 4+1",
        Observation('not {"word": "5"}', -0.25),
        Observation("Invalid action: not that word", -2),
        End(1.0),
    ]


def test_no_more_conversations_are_opened_than_the_server_or_the_config_allows(words):
    assert spec_of(words).most_open == 2
    assert spec_of(words, {"concurrency": 1}).most_open == 1


def test_a_full_server_is_waited_for_but_not_for_ever(words):
    spec = spec_of(words)
    first, second, third = (instance(spec, seed) for seed in range(3))
    impatient = instance(spec, patience=0.1)

    async def crowd():
        await first.reset()
        await second.reset()
        waiting = asyncio.create_task(third.reset())
        with pytest.raises(RuntimeError, match="stayed full"):
            await impatient.reset()
        assert not waiting.done()
        await first.close()
        assert await waiting == "say 2+1"
        await asyncio.gather(second.close(), third.close(), impatient.close())

    asyncio.run(crowd())


def test_a_wrong_address_or_field_is_refused(words):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{unused.getsockname()[1]}", f"{words}/typo"):
            with pytest.raises(UserError, match=r"env\.game\.openenv\.url=.* start the server"):
                spec_of(url)
    with pytest.raises(UserError, match="no field hnt; did you mean hint"):
        spec_of(words, observation_fields=["hnt"])
    with pytest.raises(UserError, match="no field wrd; did you mean word"):
        spec_of(words, action_field="wrd")


@pytest.mark.parametrize(("server", "layout"), [("mock", [IN_PROCESS]), slow("real", [])])
def test_a_run_needs_only_the_address_of_a_small_server(request, server, layout, config_file):
    url = f"{request.getfixturevalue(server)}/words"
    job = (
        f"env.game={{openenv: {{url: '{url}', num_seeds: 4}}, max_turns: 2, num_workers: 1}}",
        "env.python.reward=null",
        "data.default.env_name=game",
        "policy.max_total_sequence_length=64",
        "checkpointing.enabled=false",
    )
    refusal = grpo(config_file, IN_PROCESS, *job, status=2).stderr
    assert "line 1 has no column seed, which env.game.openenv.reset_columns" in refusal

    grpo(config_file, *layout, *job, "data.train.data_path=null", "grpo.max_num_steps=1")
    step = metrics(config_file.parent)[1]
    samples = read_lines(config_file.parent / "logs/exp_001/train_data_step1.jsonl")
    assert step["train/reward_errors"] == 0 and step["train/token_mult_prob_error"] < 1.001
    assert len(samples) == 16
    for sample in samples:
        seed = int(sample["row"].removeprefix("env.game, seed "))
        assert f"u:say {seed}" in sample["rendered_prompt"]
        assert sample["reward"] in (1, 0.75, -0.5)  # It is right at once, after a miss, or never.


@pytest.mark.slow
def test_an_action_with_several_fields_is_written_as_json(real):
    first, *later = play(
        instance(spec_of(f"{real}/moves")),
        "right",
        '{"direction": "up", "steps": 1}',
        'I go:\n```json\n{"direction": "left", "steps": 1}\n```',
        '{"direction": "right", "steps": 5}',
    )
    seen, _, schema = first.partition("\n\nReply with a JSON object that fits this schema:\n")
    assert json.loads(seen) == {"position": 0, "goal": 4}
    assert list(json.loads(schema)["properties"]) == ["direction", "steps"]
    assert later == [
        Observation("Invalid action: the reply holds no JSON object"),
        Observation("Invalid action: direction: Input should be 'left' or 'right'"),
        Observation('{"position": -1, "goal": 4}'),
        End(1.0),
    ]
    with pytest.raises(UserError, match="also needs steps"):
        spec_of(f"{real}/moves", action_field="direction")


@pytest.mark.slow
def test_an_mcp_servers_tools_are_listed_and_called(real):
    first, result, unknown = play(
        instance(spec_of(f"{real}/tools")),
        '{"tool_name": "shout", "arguments": {"text": "hi"}}',
        '{"tool_name": "whisper"}',
    )
    assert "Return the text in capitals." in first
    assert json.loads(result.text)["result"]["data"] == "HI"
    assert "whisper" in json.loads(unknown.text)["error"]["message"]


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("fields", "required", "reply", "action"),
    [
        ({"code": TEXT, "timeout": NUMBER}, ["code"], "12", {"code": "12"}),
        ({"say": {"anyOf": [TEXT, {"type": "null"}]}, "metadata": {}}, [], "{}", {"say": "{}"}),
        ({"cell": NUMBER}, ["cell"], " 12\n", {"cell": 12}),
        ({"cell": NUMBER}, ["cell"], '{"cell": 1}, no, {"cell": 2}.', {"cell": 2}),
        ({"way": TEXT | {"enum": ["up"]}}, ["way"], "up", {"way": "up"}),
        ({"a": TEXT, "b": {}}, [], '{"a": "}", "b": {"c": 1}}', {"a": "}", "b": {"c": 1}}),
        ({"a": TEXT, "b": {}}, [], '{"b": {"a": "inner"}, "a": "cut of', None),
        ({"a": TEXT, "b": {}}, [], '<think>{"a": "only a thought"}</think>', None),
        pytest.param({"a": TEXT, "b": {}}, [], '{"a":' * 20_000, None, id="deep"),
    ],
)
def test_the_schema_decides_how_a_reply_is_read(fields, required, reply, action):
    actions = ActionFormat.of_schema({"properties": fields, "required": required})
    if action is None:
        with pytest.raises(NoAction):
            actions.action(reply)
    else:
        assert actions.action(reply) == action


def test_the_config_chooses_what_the_model_sees_of_an_observation():
    observation = {"board": "é", "score": 1, "metadata": {"answer": 2}}
    assert observation_text(observation, None) == '{"board": "é", "score": 1}'
    assert observation_text(observation, ["board"]) == "é"
    assert observation_text(observation, ["metadata"]) == '{"metadata": {"answer": 2}}'
