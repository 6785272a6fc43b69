"""A script's reward is the same experiment wherever it stands, and another one if it changes."""

import pytest

from nemo_rl.environments.script_code import ScriptCode, naming
from nemo_rl.environments.user_code import code_of

SCRIPT = '''
import re
from functools import partial

WORDS, PATTERN, UNUSED = {"yes", "no"}, re.compile("a+"), 1

def depth(n):
    return depth(n - 1) + 1 if n else 0

class Judge:
    BONUS = 10
    def __init__(self, weight):
        self.weight = weight
    def __call__(self, response, floor=20, *, cap=30):
        """It judges."""
        found = [word for word in response.split() if word in WORDS and PATTERN.match(word)]
        return self.weight * depth(len(found)) + self.BONUS

reward = partial(Judge(40), cap=50)
'''


def identity(text, file="script.py"):
    namespace = {"__name__": "__main__", "__file__": file}
    exec(compile(text, file, "exec"), namespace)
    code = ScriptCode.of("reward", namespace["reward"])
    with naming({code.path(): code}):
        return code_of(code.path())


def test_the_file_its_lines_and_what_the_reward_does_not_use_do_not_count():
    moved = "# A comment.\n\n" + SCRIPT.replace(
        '"no"}, re.compile("a+"), 1', '"no"}, re.compile("a+"), 2'
    )
    assert identity(moved.replace("It judges.", "It scores."), "cell_7.py") == identity(SCRIPT)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"yes"', '"oui"'),
        ("a+", "b+"),
        ("+ 1 if", "- 1 if"),
        ("word in WORDS", "word not in WORDS"),
        *((str(number), "7") for number in (10, 20, 30, 40, 50)),
    ],
)
def test_a_change_to_its_code_or_to_a_value_that_it_uses_counts(old, new):
    assert identity(SCRIPT.replace(old, new)) != identity(SCRIPT)
