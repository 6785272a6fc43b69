"""These helpers score texts with a real scorer."""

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
