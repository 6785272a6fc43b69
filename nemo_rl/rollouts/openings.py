"""This module finds what the policy is first shown of a prompt, for `nemo-rl preview`."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from nemo_rl.config.env import EnvConfig
from nemo_rl.data.chat.contexts import ContextEncoder, with_images
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.scorer import Scorer
from nemo_rl.environments.spec import EnvironmentSpec
from nemo_rl.environments.tools.types import Schema

log = logging.getLogger(__name__)


def first_contexts(
    prompts: Sequence[Prompt], config: EnvConfig, chat: ChatTokenizer
) -> list[np.ndarray]:
    """Return each prompt's tokens, with the schemas of any tools that its environment has.

    This loads those tools, and warns of each environment that writes its own messages.
    """
    schemas: dict[str, list[Schema]] = {}
    for name in sorted({prompt.env_name for prompt in prompts} & config.own.keys()):
        if config.own[name].kind == "tools":
            spec = replace(EnvironmentSpec.of(name, config), rewards=[])
            with closing(Scorer(spec, 1)) as scorer:
                schemas[name] = scorer.tool_schemas()
        elif not config.own[name].needs_prompts:
            log.warning(
                "env.%s writes its own messages, which a preview cannot show. A run logs what the "
                "model saw as each sample's rendered_prompt.",
                name,
            )
    encoder = ContextEncoder(chat, ())
    return [
        _with_tools(it, schemas[it.env_name], encoder) if it.env_name in schemas else it.tokens
        for it in prompts
    ]


def _with_tools(prompt: Prompt, tools: list[Schema], encoder: ContextEncoder) -> np.ndarray:
    messages = encoder.protected(prompt.messages, len(prompt.messages))
    tokens = encoder.encode(encoder.render(messages, prompt.variables | {"tools": tools}))
    if not prompt.images:
        return tokens
    tagged = encoder.encode(encoder.render(messages, prompt.variables))
    return with_images(tokens, tagged, prompt.tokens, prompt.images)[0]
