"""These helpers score texts with a real scorer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from nemo_rl.config.env import EnvConfig
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.environments.types import Problem, Reply


def open_scorer(name, cores=1, **settings):
    """Return a context with the scorer of the environment `name`, which has these settings."""
    return closing(Scorer(EnvironmentSpec.of(name, EnvConfig(**{name: settings})), cores))


def replies(texts):
    return [Reply.of_text(text) for text in texts]


def score(scorer, prompt, texts, answer):
    return scorer.score(Problem(prompt, answer), replies(texts))


def open_tools(cores=1, **settings):
    """Return a context with the scorer of an environment that has these tools."""
    return open_scorer("task", cores, rewards=[{"path": "first_integer"}], **settings)


def call_together(scorer, calls):
    """Make all the calls at once, each a name and its arguments, and return their results."""
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: scorer.call_tool(*call), calls))


def open_reward_model(name, **kwargs):
    """Return a context with the scorer of an environment whose only reward is this model."""
    entry = {"path": "reward_model", "kwargs": {"model_name": str(name), **kwargs}}
    return open_scorer("task", rewards=[entry])


def score_conversations(scorer, prompt, texts):
    problem = Problem(prompt, None, [{"role": "user", "content": prompt}])
    return scorer.score(problem, replies(texts))
