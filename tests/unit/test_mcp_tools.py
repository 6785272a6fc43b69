"""These tests take tools from servers that are written with MCP's own SDK."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from nemo_rl import redaction
from nemo_rl.cli import main
from nemo_rl.config.load import load_config
from nemo_rl.environments.tools.types import ToolResult
from nemo_rl.errors import UserError
from tests.scoring import call_together, open_tools

SERVER = '''
import asyncio, os, subprocess, sys
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")
barrier = asyncio.Barrier(120)

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
async def meet() -> int:
    return await barrier.wait()

@server.tool()
async def act(what: str, context: Context):
    match what:
        case "refuse":
            raise ToolError("not today")
        case "picture":
            return ["here", Image(data=b"", format="png")]
        case "variable":
            return os.environ["GREETING"]
        case "header":
            return context.request_context.request.headers["X-Greeting"]
        case "start a program":
            program = subprocess.Popen(["sleep", "120"], start_new_session=True)
            return f"{os.getpid()} {program.pid}"
        case "crash":
            os._exit(3)
        case "hang":
            await asyncio.sleep(120)
    await asyncio.sleep(0.2)
    return what

if sys.argv[1:]:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
else:
    server.run()
'''
STDIO = {"command": sys.executable, "args": ["server.py"]}
SECRET = "Zq81mVx0PlantedValue"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("server.py").write_text(SERVER)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@contextmanager
def http_server(listener):
    """Serve on `listener`, which keeps requests waiting until the server is up. Yield its URL."""
    command = [sys.executable, "server.py", str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield url_of(listener)
        finally:
            process.kill()


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"


def act(scorer, what):
    return scorer.call_tool("act", {"what": what})


def check_tools(scorer):
    add = scorer.tool_schemas()[0]["function"]
    assert (add["name"], add["description"]) == ("add", "Add two numbers.")
    assert add["parameters"]["required"] == ["a", "b"]
    assert scorer.call_tool("add", {"a": 1, "b": 2}) == ToolResult("3")
    assert scorer.call_tool("add", {"a": "x"})[:2] == (
        "Error: invalid arguments. a: 'x' is not of type 'integer'; 'b' is a required property",
        "arguments",
    )
    refusal = act(scorer, "refuse")
    assert refusal.failure == "error" and "not today" in refusal.text
    assert act(scorer, "picture").text.startswith("here\n[The result has a part of the type image")
    met = call_together(scorer, [("meet", {})] * 120)
    assert sorted(int(result.text) for result in met) == list(range(120))


@pytest.mark.slow
def test_a_server_that_is_started_from_a_command_answers_and_leaves_no_process():
    with open_tools(2, mcp_servers={"own": STDIO | {"env_vars": {"GREETING": "hi"}}}) as scorer:
        check_tools(scorer)
        assert act(scorer, "variable").text == "hi"
        pids = list(map(int, act(scorer, "start a program").text.split()))
        assert all(map(psutil.pid_exists, pids))
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_a_server_at_a_url_answers_also_after_it_is_restarted(listener):
    settings = {"url": url_of(listener), "headers": {"X-Greeting": "hi"}}
    with ExitStack() as first:
        first.enter_context(http_server(listener))
        with open_tools(mcp_servers={"remote": settings}) as scorer:
            check_tools(scorer)
            assert act(scorer, "header").text == "hi"
            first.close()
            with http_server(listener):
                assert act(scorer, "again") == ToolResult("again")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "told"), [("crash", "process ended"), ("hang", "no result")])
def test_a_server_that_crashes_or_hangs_costs_only_that_call(fault, told):
    with open_tools(mcp_servers={"own": STDIO}, timeout_seconds=3) as scorer:
        pids = list(map(int, act(scorer, "start a program").text.split()))
        calls = [("act", {"what": what}) for what in ("a", fault, "b")]
        first, failed, last = call_together(scorer, calls)
        assert (first, last) == (ToolResult("a"), ToolResult("b"))
        assert failed.failure == "error" and told in failed.text
        assert act(scorer, "after") == ToolResult("after")
        assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_a_servers_tools_can_be_chosen_and_must_not_share_a_functions_name():
    Path("mine.py").write_text("def add(a: str): return a")
    with pytest.raises(UserError, match=r"task\.tools and env\.task\.mcp_servers\.own are named"):
        open_tools(tools=["mine.py:add"], mcp_servers={"own": STDIO})
    servers = {"own": STDIO | {"tools": ["act"]}}
    with open_tools(tools=["mine.py:add"], mcp_servers=servers) as scorer:
        assert scorer.call_tool("add", {"a": "mine"}).text == "mine"
        assert act(scorer, "its").text == "its"
        assert scorer.call_tool("meet", {}).failure == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "./missing"}, "No such file.*check that its command starts an MCP server"),
        ({"command": "true"}, "check that its command starts an MCP server"),
        ({"command": "sleep", "args": ["120"], "startup_timeout_seconds": 1}, "within 1 s"),
        (STDIO | {"tools": ["ad"]}, "has no tool 'ad'.*add"),
    ],
)
def test_a_server_that_does_not_give_its_tools_is_refused(settings, message):
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(UserError, match=rf"env\.task\.mcp_servers\.own .*{message}"):
        open_tools(mcp_servers={"own": settings})
    left = set(psutil.Process().children(recursive=True)) - before
    assert [process for process in left if "resource_tracker" not in str(process.cmdline())] == []


@pytest.mark.slow
def test_a_url_at_which_nothing_listens_is_refused():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"ConnectError.*check its url and headers"):
            open_tools(mcp_servers={"remote": {"url": url_of(silent)}})


def with_server(settings):
    return f"env.task={{rewards: [{{path: first_integer}}], mcp_servers: {{own: {settings}}}}}"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{}", "either a command that starts the server, or its url"),
        ("{command: a, url: 'http://127.0.0.1'}", "either a command"),
        ("{url: 127.0.0.1}", "must start with http"),
        ("{command: a, headers: {A: b}}", "headers is for a server with a url"),
    ],
)
def test_a_server_has_one_transport(settings, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides=[with_server(settings)])


@pytest.mark.parametrize(
    "settings",
    [
        f"{{command: a, env_vars: {{ANY: {SECRET}}}}}",
        f"{{command: a, args: [--api-key, {SECRET}]}}",
        f"{{url: 'http://127.0.0.1', headers: {{Authorization: Bearer {SECRET}}}}}",
        "{url: 'http://127.0.0.1', headers: {X-Team: '${oc.env:TEAM}'}}",
        f"{{url: 'http://127.0.0.1/mcp?key={SECRET}'}}",
    ],
)
def test_a_servers_secrets_are_not_shown(settings, capsys, monkeypatch):
    monkeypatch.setattr(redaction, "_hidden_anywhere", set())
    monkeypatch.setattr(redaction, "_hidden_at_key", set())
    monkeypatch.setenv("TEAM", SECRET)
    overrides = [with_server(settings), "data.default.env_name=task"]
    assert main(["config", *overrides]) == 0
    shown = "".join(capsys.readouterr())
    assert SECRET not in shown and "<hidden>" in shown
    load_config(overrides=overrides)
    assert redaction.redact(f"refused {SECRET}") == "refused <hidden>"
