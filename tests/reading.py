"""These helpers read a source as GRPO does, with no tokenizer."""

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.columns import Columns
from nemo_rl.data.sources.rows import read_rows


def problems(**source):
    source = SourceConfig(**source)
    return [Columns(source).problem(row, where) for where, row in read_rows(source)]


def read(path, **source):
    return [
        {"input": messages[-1]["content"], "output": answer}
        for messages, answer in problems(data_path=str(path), **source)
    ]
