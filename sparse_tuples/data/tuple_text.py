"""Parse records as Python prints them. The text is tokenised, never evaluated."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from examplekit.errors import UserError, shorten

from .records import MAX_IDS, MAX_NESTING, Record, check_size, make_record, too_deep

SHAPE = "((count, span, [ids], entropy, array([weights])), array([target]))"
_TOKEN = re.compile(
    r"""(?P<skip>[\s,]+ | \#.* | dtype\s*=\s*['"]?[\w.]+['"]? | shape\s*=\s*\([\d,\s]*\))
      | (?P<number>[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|nan|inf))(?=[\s,)\]\#]|$)
      | (?P<call>(?:(?:np|numpy|torch)\.)?(?:array|tensor|u?int\d+|float\d+)\()
      | (?P<open>[(\[]) | (?P<close>[)\]])
      | (?P<other>[^\s,()\[\]]+)""",
    re.VERBOSE,
)


class Group(list[Any]):
    """What stands between two brackets."""

    def __init__(self, opener: str, line: int) -> None:
        self.opener, self.line = opener, line


def parse_tuples(text: str, path: Path) -> Iterator[tuple[str, Record]]:
    """The file may be one list of records, several, or one record after another."""
    for value in _parse(text, path):
        for item in [value] if _is_record(value) or not _holds_records(value) else value:
            place = f"{path}:{getattr(item, 'line', getattr(value, 'line', 1))}"
            if not _is_record(item):
                raise UserError(f"{place}: found {shorten(item)}. Write each record as {SHAPE}.")
            count, span, ids, entropy, weights = item[0]
            target = item[1] if len(item) == 2 else []
            yield place, make_record(place, ids, weights, target, (count, span, entropy))


def _is_record(value: Any) -> bool:
    if not (isinstance(value, list) and len(value) in (1, 2) and isinstance(value[0], list)):
        return False
    return len(value[0]) == 5 and not isinstance(value[0][0], list)


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and (not value or any(map(_is_record, value)))


def _parse(text: str, path: Path) -> Group:
    stack, line = [Group("", 1)], 1
    for match in _TOKEN.finditer(text):
        kind, token = match.lastgroup, match.group()
        if kind == "skip":
            line += token.count("\n")
        elif kind == "number":
            whole = token.lstrip("+-").isdigit() and len(token) < 100
            stack[-1].append(int(token) if whole else float(token))
            if len(stack[-1]) > MAX_IDS:
                check_size(f"{path}:{line}", len(stack[-1]))
        elif kind in ("open", "call"):
            stack.append(Group(token, line))
            if len(stack) > MAX_NESTING:
                raise too_deep(f"{path}:{line}")
        elif kind == "close":
            group = stack.pop()
            if group.opener[-1:] + token not in ("()", "[]"):
                raise UserError(
                    f"{path}:{line}: this {token} closes nothing. Balance the brackets."
                )
            is_call = len(group.opener) > 1 and len(group) == 1  # array([...]) stands for its list
            stack[-1].append(group[0] if is_call else group)
        elif token == "...":
            raise UserError(
                f"{path}:{line}: NumPy cut this array short with '...' when it was printed. Write "
                "the file again after np.set_printoptions(threshold=sys.maxsize)."
            )
        else:
            raise UserError(
                f"{path}:{line}: {shorten(token)} isn't a number, a bracket or array(...). Write "
                f"each record as {SHAPE}."
            )
    if len(stack) > 1:
        raise UserError(
            f"{path}:{stack[-1].line}: this {stack[-1].opener} is never closed. If the file was "
            "cut short, copy it again."
        )
    return stack[0]
