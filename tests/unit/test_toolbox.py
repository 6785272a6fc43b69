"""A user's functions become tools, and whatever a call does, the model gets a result."""

import sys
from pathlib import Path

import psutil
import pytest

from nemo_rl.environments.spec import Target
from nemo_rl.environments.tools.functions import load_functions
from nemo_rl.environments.tools.types import ToolResult
from nemo_rl.errors import UserError
from tests.scoring import call_together, open_tools

TOOLS = '''
from __future__ import annotations
import asyncio, dataclasses, functools, os, subprocess, sys, threading, time
from typing import Literal
from pydantic import Field

@dataclasses.dataclass
class Point:
    x: int

def search(query: str, schema: Literal["a", "b"] = "a", *, limit: int = Field(5, ge=1)):
    """Search the notes.

    It is slow.

    Args:
        query: The words to look for.
        limit: How many to return.

    Returns:
        The notes.
    """
    return {"query": query, "schema": schema, "limit": limit}

search_cats = functools.partial(search, query="cats")

async def shift(point: Point):
    return Point(point.x + 1)

notes = []
def note(text: str):
    notes.append(text)

def recall():
    return notes

threads, tasks = threading.Barrier(200), asyncio.Barrier(200)
def meet_in_threads():
    return threads.wait()

async def meet_in_tasks():
    return await tasks.wait()

def act(what: str):
    match what:
        case "raise":
            raise ValueError("no")
        case "stop iteration":
            next(iter([]))
        case "time out by itself":
            raise TimeoutError("upstream")
        case "exit":
            sys.exit(4)
        case "crash":
            os._exit(3)
        case "hang":
            program = subprocess.Popen(["sleep", "120"])
            open("pid", "w").write(str(program.pid))
            program.wait()
        case "long":
            return "x" * 1300
        case "surrogate":
            return "a\\ud800"
    time.sleep(0.2)
    return what

async def fail():
    raise KeyError("k")

def untyped(a): ...
def open_ended(**options: str): ...
def opaque(lock: threading.Thread): ...
constant = 3
'''
NAMES = "search shift note recall meet_in_threads meet_in_tasks act fail"
PATHS = [f"mine.py:{name}" for name in NAMES.split()]


@pytest.fixture(scope="module", autouse=True)
def in_own_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tools"))
        patch.setattr(sys, "path", list(sys.path))
        Path("mine.py").write_text(TOOLS)
        yield


@pytest.fixture(scope="module")
def scorer(in_own_folder):
    with open_tools(tools=PATHS, max_tool_result_characters=300) as scorer:
        yield scorer


def test_a_schema_comes_from_the_signature_and_the_docstring(scorer):
    limit = {"type": "integer", "default": 5, "minimum": 1, "description": "How many to return."}
    assert [schema["function"]["name"] for schema in scorer.tool_schemas()] == NAMES.split()
    assert scorer.tool_schemas()[0] == {
        "type": "function",
        "function": {
            "name": "search",
            "description": "Search the notes.\n\nIt is slow.",
            "parameters": {
                "type": "object",
                "properties": {
                    "query": {"type": "string", "description": "The words to look for."},
                    "schema": {"type": "string", "enum": ["a", "b"], "default": "a"},
                    "limit": limit,
                },
                "required": ["query"],
            },
        },
    }


def test_a_partial_has_the_description_of_its_function():
    (tool,) = load_functions([Target("key", "mine.py:search_cats")])
    assert tool.name == "search_cats" and tool.description.startswith("Search the notes.")


@pytest.mark.parametrize(
    ("name", "arguments", "text"),
    [
        ("search", {"query": "é"}, '{"query": "é", "schema": "a", "limit": 5}'),
        ("search", {"query": "", "limit": "2"}, '{"query": "", "schema": "a", "limit": 2}'),
        ("shift", {"point": {"x": 1}}, '{"x": 2}'),
        ("act", {"what": "long"}, "x" * 300 + "\n[1,000 more characters were cut.]"),
        ("act", {"what": "surrogate"}, "a?"),
    ],
)
def test_arguments_get_their_types_and_the_result_is_text(scorer, name, arguments, text):
    assert scorer.call_tool(name, arguments) == ToolResult(text)


def test_the_tools_of_one_file_share_its_module(scorer):
    assert scorer.call_tool("note", {"text": "a"}).text == "null"
    assert scorer.call_tool("recall", {}).text == '["a"]'


@pytest.mark.parametrize(
    ("name", "arguments", "failure", "told"),
    [
        ("find", {}, "unknown", "no tool named 'find'. The tools are: search, shift"),
        ("search", {}, "arguments", "query: Field required"),
        ("search", {"query": "a", "page": 2}, "arguments", "page: Extra inputs"),
        ("search", {"query": "a", "limit": 0}, "arguments", "limit: Input should be greater"),
        ("shift", {"point": {"x": "a"}}, "arguments", "point.x: Input should be a valid integer"),
        ("act", {"what": "raise"}, "error", "ValueError: no"),
        ("act", {"what": "stop iteration"}, "error", "StopIteration"),
        ("act", {"what": "time out by itself"}, "error", "TimeoutError: upstream"),
        ("act", {"what": "exit"}, "error", "SystemExit: 4"),
        ("fail", {}, "error", "KeyError: 'k'"),
    ],
)
def test_the_model_is_told_of_a_failure(scorer, name, arguments, failure, told):
    result = scorer.call_tool(name, arguments)
    assert result.failure == failure and result.text.startswith("Error: ") and told in result.text
    if failure == "error":
        assert f"in {name}" in result.traceback.splitlines()[1] and "mine.py" not in result.text


@pytest.mark.parametrize("name", ["meet_in_threads", "meet_in_tasks"])
def test_hundreds_of_calls_wait_at_once_in_one_process(scorer, name):
    results = call_together(scorer, [(name, {})] * 200)
    assert sorted(int(result.text) for result in results) == list(range(200))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "told"),
    [("crash", "the tool's process ended with status 3"), ("hang", "no result within 2 s")],
)
def test_a_tool_that_crashes_or_hangs_costs_only_its_own_call(fault, told):
    texts = [*"abcd", fault, *"efgh"]
    with open_tools(tools=PATHS, timeout_seconds=2) as scorer:
        results = call_together(scorer, [("act", {"what": text}) for text in texts])
        assert scorer.call_tool("act", {"what": "after"}) == ToolResult("after")
        assert fault != "hang" or not psutil.pid_exists(int(Path("pid").read_text()))
    failed = results.pop(texts.index(fault))
    assert failed.failure == "error" and told in failed.text
    assert results == [ToolResult(text) for text in "abcdefgh"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("mine.py", "write path/to/file.py:function"),
        ("mine.py:missing", "has no attribute 'missing'"),
        ("mine.py:constant", "3 is not a callable"),
        ("mine.py:Point", "for a class, use class_path"),
        ("mine.py:untyped", "parameter a has no type"),
        ("mine.py:open_ended", "parameter options is variadic keyword"),
        ("mine.py:opaque", "threading.Thread"),
    ],
)
def test_what_cannot_be_a_tool_is_refused(path, message):
    with pytest.raises(UserError, match=f"env.task.tools.0={path}.*{message}"):
        load_functions([Target("env.task.tools.0", path)])


@pytest.mark.slow
def test_two_tools_with_one_name_are_refused():
    Path("other.py").write_text("def recall(): ...")
    with pytest.raises(UserError, match=r"two tools in env\.task\.tools are named 'recall'"):
        open_tools(tools=["mine.py:recall", "other.py:recall"])
