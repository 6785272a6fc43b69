"""This module handles the sections of `env` that set up NeMo RL's own environments."""

from nemo_rl.config.env import defines_an_environment
from nemo_rl.config.merge import Tree, value_at
from nemo_rl.errors import UserError

# A config may list several of these, and only one that a source names has any effect.
_NAMED_BY_SOURCES = (
    "clevr-cogent",
    "code",
    "code_jaccard",
    "dapo",
    "geometry3k",
    "math_multi_reward",
    "nemo_gym",
    "refcoco",
)
# A script may choose one of these whatever the sources say.
_CHOSEN_BY_SCRIPTS = ("reward_model", "sliding_puzzle_game")


def remove_their_environments(tree: Tree) -> set[str]:
    """Take out and return the sections that nothing uses, and refuse one that is used."""
    sections = tree.get("env")
    if not isinstance(sections, dict):
        return set()
    removed = set()
    for name in (*_NAMED_BY_SOURCES, *_CHOSEN_BY_SCRIPTS):
        if name not in sections or defines_an_environment(sections[name]):
            continue
        if name in _CHOSEN_BY_SCRIPTS or name in _env_names(tree):
            raise UserError(
                f"env.{name}: NeMo RL's {name} environment is not supported; replace that section "
                f"by one that lists its rewards in env.{name}.rewards, or has a class_path"
            )
        del sections[name]
        removed.add(f"env.{name}")
    return removed


def _env_names(tree: Tree) -> list[object]:
    sources = [tree.get("data")]  # An eval.yaml has its source's keys here.
    for side in ("default", "train", "validation"):
        given = value_at(tree, ("data", side))
        sources += given if isinstance(given, list) else [given]
    return [value_at(source, ("env_name",)) for source in sources]
