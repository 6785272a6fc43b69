"""This module checks at the start that a source's rows have what its rewards ask for."""

from collections.abc import Iterable

from nemo_rl.data.prompts import Prompt
from nemo_rl.data.sources.source import Source
from nemo_rl.environments.arguments import Needs
from nemo_rl.environments.spec import Target
from nemo_rl.errors import UserError


def check_rows(source: Source[Prompt], needs_of_targets: Iterable[tuple[Target, Needs]]) -> None:
    """Raise UserError if a reward needs a column, or an answer, that no row of `source` has.

    A built-in reward that needs an answer needs one in every row. The user's own gets None.
    """
    columns = source.columns
    for target, needs in needs_of_targets:
        if missing := [name for name in needs.columns if name not in columns.names]:
            raise UserError(
                f"{target} takes `{missing[0]}`, and {source.name} has no such column, only "
                f"{', '.join(map(repr, columns.names))}; add the column, or give the argument a "
                "default or a value in kwargs"
            )
        is_met = columns.has_answers and not target.is_built_in
        if needs.answer and columns.first_missing_answer and not is_met:
            raise UserError(f"{target} needs an answer. {columns.first_missing_answer}")
