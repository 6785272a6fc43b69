"""Each recipe of the cookbook gives its replies the rewards that the page says."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from nemo_rl.config.env import EnvConfig
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.environments.types import Problem, Reply
from tests.judges import Response, judge_server

PAGE = Path(__file__).parents[2] / "docs/guides/reward-cookbook.md"
RECIPES = dict(recipe.split("\n", 1) for recipe in PAGE.read_text().split("\n### ")[1:])
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TABLE_LINE = re.compile(r"^\| `(.*)` \| (\S+) \|$", re.MULTILINE)


def respond(request):
    return (
        Response(200, {"passed": 1}) if request.path == "/run" else "Correct, but hard.\nScore: 5"
    )


def case(title):
    """Loading SymPy or the OpenAI client takes seconds, so the recipes that use them are slow."""
    is_slow = re.search("math|path: judge", RECIPES[title])
    return pytest.param(title, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("title", [case(title) for title in RECIPES])
def test_a_recipe_pays_what_its_table_says(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(BLOCK.findall(RECIPES[title]))
    texts, rewards = zip(*TABLE_LINE.findall(RECIPES[title]), strict=True)
    Path("rewards.py").write_text(blocks.get("python", ""))
    row = json.loads(blocks["json"])
    messages = [{"role": "user", "content": row["input"]}]
    problem = Problem(row["input"], row.get("output"), messages, row)
    replies = [Reply.of_text(text, token_ids=list(text.encode())) for text in texts]

    with judge_server(respond) as server:
        text = blocks["yaml"].replace("http://localhost:8000", server.base_url.removesuffix("/v1"))
        spec = EnvironmentSpec.of("task", EnvConfig(**yaml.safe_load(text)["env"]))
        with closing(Scorer(spec, cores=1)) as scorer:
            scores = scorer.score(problem, replies)
    assert [score.error for score in scores] == [None] * len(scores)
    assert [score.reward for score in scores] == pytest.approx(list(map(float, rewards)))
