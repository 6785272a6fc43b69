"""This module finds a reply's last boxed answer."""

import re
from itertools import pairwise

from nemo_rl.environments.math.formulas import Kind, Span, text_before

_BOX = r"\\(?:boxed|fbox|framebox)"
_BRACES = re.compile(rf"(?P<box>{_BOX}\s*\{{)|{_BOX} +(?P<bare>-?[\d.]*\w+)|\\.|[{{}}]", re.DOTALL)
_ASSIGNMENT = r"\b([a-zA-Z])(?:_\{?\d\}?)? ?="
_BETWEEN_BOXES = re.compile(r"\\text(?:bf|rm)?|\\q?quad|\\[,;: ()\[\]]|[\s${}*]|" + _ASSIGNMENT)
_CONJUNCTION = re.compile(r"[,;]|,?(or|and)(?:maybe|perhaps|possibly)?")
_BOX_NAME = re.compile(_ASSIGNMENT + " ?$")


def boxed_answer(text: str, kind: Kind = "list") -> str | None:
    r"""Return the content of the last closed box, or of the list of boxes that it ends.

    Boxes form a list if a comma, a semicolon, "or" or "and" links them, with no other prose between
    them. So `\boxed{2} or \boxed{3}` gives `2 or 3`, and `\boxed{2}, so \boxed{3}` gives `3`.
    `_last_list` says how `kind` can cut a list short.

    Empty boxes are ignored. If no closed box has content, the result is "" if a box was left open,
    and otherwise None.
    """
    if not re.search(_BOX, text):
        return None
    boxes: list[Span] = []  # The text of a box with braces is filled in afterwards.
    opened: list[re.Match[str]] = []
    for token in _BRACES.finditer(text):
        if token["bare"]:
            boxes.append(Span(*token.span(), token["bare"]))
        elif token[0].endswith("{") and token[0] != r"\{":
            opened.append(token)
        elif token[0] == "}" and opened:
            opening = opened.pop()
            if not opening["box"]:
                continue
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()  # Drop a box that is nested in the one that just closed.
            boxes.append(Span(opening.start(), token.end(), ""))
    contents = [box._replace(text=box.text or _inside(text, box)) for box in boxes]
    filled = [box for box in contents if box.text.strip()]
    if not filled:
        return "" if any(opening["box"] for opening in opened) else None
    return _last_list(text, filled, kind)


def _last_list(text: str, boxes: list[Span], kind: Kind) -> str:
    r"""Join the last box with those before it that "or", "and" or a comma links to it.

    If `kind` is "value", boxes that assign different variables are joined only by "or". So
    `r = \boxed{3}, s = \boxed{18}` gives 18, since the first box is a step toward the answer.
    """
    parts = [boxes[-1].text]
    for later, earlier in pairwise(reversed(boxes)):
        between = _BETWEEN_BOXES.sub("", text[earlier.end : later.start])
        conjunction = _CONJUNCTION.fullmatch(between)
        if not conjunction:
            break
        names = set(_BOX_NAME.findall(text_before(text, earlier)))
        names.update(_BOX_NAME.findall(text_before(text, later)))
        if len(names) == 2 and kind == "value" and conjunction[1] != "or":
            break  # They are two steps, as in "r = 3, and A = 18".
        parts += [f" {conjunction[1] or ','} ", earlier.text]
    return "".join(reversed(parts))


def _inside(text: str, box: Span) -> str:
    return text[text.index("{", box.start) + 1 : box.end - 1]
