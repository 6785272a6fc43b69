"""This module turns a row whose options have columns of their own into a lettered question."""

from hashlib import sha256
from string import ascii_uppercase
from typing import Any

from nemo_rl.config.data import SourceConfig
from nemo_rl.data.chat.dotted_keys import describe_missing
from nemo_rl.data.chat.messages import as_text
from nemo_rl.errors import UserError


def with_choices(row: dict[str, Any], source: SourceConfig, where: str) -> dict[str, Any]:
    """Return `row` with its options listed under the question, and a letter as its answer.

    The options are ordered by a hash of their text and the question's. So the right one may stand
    anywhere, and every run and model sees the same order.
    """
    row = dict(row)
    keys = (source.input_column, source.output_column, *source.named.distractor_keys)
    texts = []
    for key in keys:
        text = as_text(row.get(key))
        if not isinstance(text, str):
            raise UserError(
                f"{where}: {describe_missing(row, key)}; a {source.dataset_name} row needs text in "
                f"each of {', '.join(keys)}"
            )
        texts.append(text.strip())
        del row[key]
    question, *options = texts
    options = [" ".join(option.split()) for option in options]  # Each must fit on one line.
    shuffled = sorted(
        options, key=lambda option: sha256(f"{question!a}{option!a}".encode()).digest()
    )
    lines = [f"{ascii_uppercase[index]}. {option}" for index, option in enumerate(shuffled)]
    return row | {
        source.input_column: "\n".join([question, "", *lines]),
        source.output_column: ascii_uppercase[shuffled.index(options[0])],
    }
