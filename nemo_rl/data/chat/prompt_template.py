"""This module applies a source's `prompt_file` and `system_prompt_file` to a row's messages."""

from string import Formatter

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.messages import Messages, last_user_index
from nemo_rl.errors import UserError
from nemo_rl.files import locate, read_text


class PromptTemplate:
    """This wraps a row's last user message in the prompt file, and adds the system prompt.

    If the row starts with a system message, that is kept, and the system prompt is not added.
    """

    def __init__(self, source: SourceConfig) -> None:
        self.template = _read_template(source.prompt_file) if source.prompt_file else "{}"
        self.system = _read(source.system_prompt_file) if source.system_prompt_file else None

    def __call__(self, messages: Messages) -> tuple[Messages, str]:
        """Return the new messages, and the new text of the last user message."""
        messages = list(messages)
        last = last_user_index(messages)
        text = self.template.format(messages[last]["content"])
        messages[last] = messages[last] | {"content": text}
        if self.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system})
        return messages, text


def _read(name: str) -> str:
    return read_text(locate(name)).rstrip("\n")


def _read_template(name: str) -> str:
    """Read a prompt file, and refuse it unless its only format field is one `{}`."""
    template = _read(name)
    rule = f"{name} must hold exactly one {{}}, and write any other brace twice: \\boxed{{{{}}}}"
    try:
        slots = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise UserError(rule) from error
    if slots != [("", "", None)]:
        raise UserError(rule)
    return template
