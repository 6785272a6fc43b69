"""These helpers show rows as the model sees them, with a tokenizer of bytes and mock templates."""

import functools
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fixtures import tiny
from nemo_rl.config.data import DataConfig
from nemo_rl.config.env import OwnEnvConfig
from nemo_rl.config.policy import TokenizerConfig
from nemo_rl.config.sft_run import SFTRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import PromptLimits, load_prompts
from nemo_rl.data.sft import load_examples

VOCAB = 300
_HEADER = "{{ 'assistant:' if add_generation_prompt }}"

# Like SmolLM2's, this writes any role, and nothing but the contents.
PLAIN = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}" + _HEADER

# Like Qwen3.5's, this needs a user and arguments as a map, and forgets earlier reasoning. Like
# Qwen3's, it skips roles that it does not know.
THINKING = (
    "{% set asked = messages | map(attribute='role') | list %}"
    "{{ raise_exception('no query') if 'user' not in asked }}{{ tools | tojson if tools }}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}{{ m.role }}:"
    "{% set is_last = 'user' not in asked[loop.index:] %}"
    "{% if m.reasoning_content and is_last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content if is_last else m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}("
    "{% for name, value in call.function.arguments | items %}{{ name }}={{ value }}{% endfor %})"
    "{% endfor %}</s>{% endfor %}"
    + _HEADER
    + "{{ '<think></think>' if add_generation_prompt and enable_thinking is false }}"
)

# Like Llama 3.1's, this writes arguments and tool results as JSON, and a call without its content.
ESCAPING = (
    "{% for m in messages %}{{ m.role }}:{% if 'tool_calls' in m %}"
    "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
    "{% else %}{{ m.content | tojson if m.role == 'tool' else m.content | trim }}{% endif %}</s>"
    "{% endfor %}" + _HEADER
)

# Like DeepSeek-R1's, this cuts all reasoning, and writes a call only from text and a null content.
CUTTING = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is none %}{% for call in m.tool_calls %}"
    "{{ call.type + ' ' + call.function.name + call.function.arguments }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}</s>{% endfor %}"
    "{{ 'assistant:<think>\\n' if add_generation_prompt }}"
)

# Like Gemma 4's, this template writes a tool's result as a part of the reply that called it.
RESULTS_AFTER_CALLS = (
    "{% for m in messages %}{% if m.role != 'tool' %}{{ m.role }}:{{ m.content }}"
    "{% for result in messages[loop.index :] if m.tool_calls and result.role == 'tool' %}"
    "[{{ m.tool_calls[0].function.name }}={{ result.content }}]{% endfor %}"
    "{{ '\\n' }}{% endif %}{% endfor %}"
)
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]
CLOSING = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content | trim }}</s>\n{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def save_tokenizer(folder, template=PLAIN, adds_bos=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    core.add_tokens(["<think>", "</think>", "</tool_response>", "\n\n"])
    if adds_bos:
        bos = ("<s>", core.token_to_id("<s>"))
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)


@functools.cache
def chat_with(template, adds_bos=False):
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(folder, template, adds_bos)
        return ChatTokenizer(Path(folder), TokenizerConfig())


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def message(role, content):
    return {"role": role, "content": content}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def examples(rows, chat, data=None, sft=None, **source):
    """Load `rows`, or the file that `rows` names, as SFT does."""
    with tempfile.TemporaryDirectory() as folder:
        path = rows if isinstance(rows, Path) else tiny.write_rows(Path(folder, "a.jsonl"), rows)
        config = SFTRun(
            policy={"model_name": "unused", "max_total_sequence_length": 512},
            data={"train": {"data_path": str(path), **source}, **(data or {})},
            sft={"val_period": 0, **(sft or {})},
        )
        return load_examples(config, chat, VOCAB)[0]


def prompts(rows, chat, env=None, **source):
    """Load `rows` as GRPO does."""
    with tempfile.TemporaryDirectory() as folder:
        path = tiny.write_rows(Path(folder, "a.jsonl"), rows)
        config = DataConfig(train={"data_path": str(path), **source})
        own = {source["env_name"]: OwnEnvConfig(**env)} if env else {}
        return load_prompts(config, chat, PromptLimits(512, VOCAB, own))[0]


def sft_texts(rows, template=PLAIN, adds_bos=False, **settings):
    """Return each row as text, with «» around the tokens that carry loss."""
    chat, texts = chat_with(template, adds_bos), []
    for example in examples(rows, chat, **settings):
        words = [chat.tokenizer.decode([token]) for token in example.tokens]
        pairs = zip(words, example.loss_mask, strict=True)
        texts.append("".join(f"«{word}»" if loss else word for word, loss in pairs))
    return [text.replace("»«", "") for text in texts]


def sft_text(row, template=PLAIN, **settings):
    (text,) = sft_texts([row], template, **settings)
    return text


def grpo_text(row, template=PLAIN, adds_bos=False, **settings):
    """Return the prompt and the answer."""
    chat = chat_with(template, adds_bos)
    (prompt,) = prompts([row], chat, **settings)
    return chat.tokenizer.decode(prompt.tokens), prompt.answer


def save_model_without_weights(folder):
    """Write a model's config and the tokenizer of bytes into `folder`, and return it."""
    save_tokenizer(folder)
    tiny.model_config("llama", vocab_size=VOCAB).save_pretrained(folder)
    return folder


def shown(chat, example):
    """Return an example as text, with brackets around the tokens that carry loss."""
    words = chat.tokenizer.convert_ids_to_tokens(example.tokens)
    pairs = zip(words, example.loss_mask, strict=True)
    return "".join(f"[{word}]" if loss else word for word, loss in pairs).replace("][", "")
