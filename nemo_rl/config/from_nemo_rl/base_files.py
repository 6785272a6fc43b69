"""This module recognizes a config that has one of NeMo RL's base files, and reads it as that does.

Both projects accept null as the chat template, and they read it differently.
"""

import logging

from nemo_rl.config.merge import MergedConfig, Tree, value_at

log = logging.getLogger(__name__)

JOINED_CONTENTS = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""This chat template adds nothing to the messages, for rows that were formatted beforehand."""

# Each of NeMo RL's base files has one of these keys, which a recipe has no cause to set.
_MARKS = (
    (("policy", "dtensor_cfg"), "custom_parallel_plan"),
    (("generation",), "num_prompts_per_step"),
)


def spells_out_a_base_file(tree: Tree) -> bool:
    sections = ((value_at(tree, parent), name) for parent, name in _MARKS)
    return any(isinstance(section, dict) and name in section for section, name in sections)


def translate_null_template(tree: Tree, merged: MergedConfig) -> None:
    """In NeMo RL's files, null means no template. An override keeps the meaning of our guides."""
    for parent in (("policy", "tokenizer"), ("tokenizer",)):
        tokenizer, key = value_at(tree, parent), (*parent, "chat_template")
        if not (isinstance(tokenizer, dict) and tokenizer.get("chat_template", "") is None):
            continue
        if merged.is_overridden(key):
            log.warning(
                "The override %s=null chooses the tokenizer's own template. To join the messages "
                "with no template, as NeMo RL does, set it to null in a file.",
                ".".join(key),
            )
            continue
        tokenizer["chat_template"] = JOINED_CONTENTS
        log.warning(
            "%s=null in %s joins the messages with no template, as in NeMo RL. For the tokenizer's "
            "own template, set it to default.",
            ".".join(key),
            merged.origin(key),
        )
