"""The `format` reward pays for a reply that has the form of a regular expression."""

from nemo_rl.data.chat.reasoning import after_reasoning
from nemo_rl.environments.builtin.patterns import compile_pattern


class Format:
    """This gives 1 if `pattern` matches the whole reply, less the white space around it.

    The reply includes its reasoning, unless `skip_reasoning` is true.
    """

    def __init__(self, pattern: str, skip_reasoning: bool = False) -> None:
        self._pattern = compile_pattern(pattern)
        self._skip_reasoning = skip_reasoning

    def __call__(self, response: str) -> float:
        text = after_reasoning(response) if self._skip_reasoning else response
        return float(self._pattern.fullmatch(text.strip()) is not None)
