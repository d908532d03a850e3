"""Walk the samples' sketches as `Collate` would walk the samples, and choose the rules."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from .._core.dtypes import promote
from .._core.records import record_kind
from ..collate import Collate
from ..rules import Keep, Pack, Stack
from ..rules.base import AnyRule
from .dims import commonest
from .findings import ITEMS, Column, Findings, Path, dotted
from .numeric import rule_for_numbers
from .sketch import Sketch

Rules = dict[Path, AnyRule]

MANY_ITEMS = 32  # a record of more fields than this, all alike, is really a sequence


def as_collate(rules: Rules, skip_none: bool = False) -> Collate:
    def written(path: Path) -> Hashable:
        if any(not isinstance(part, str | int) or "." in str(part) for part in path):
            return path
        return path[0] if len(path) == 1 else dotted(path)

    by_path = {written(path): rule for path, rule in rules.items()}
    return Collate(rules.get((), by_path or None), skip_none=skip_none)


def rules_for(column: Column, path: Path, found: Findings) -> Rules:
    """The rules that the field at `path` needs, by their paths within it."""
    is_sequence = _is_sequence([sketch for _, sketch in column])
    if is_sequence:
        column = [(index, _as_list(sketch)) for index, sketch in column]
    elif any(sketch.kind == "record" for _, sketch in column):
        column = [(index, _as_record(sketch)) for index, sketch in column]
    column = _of_one_kind(column, path, found)

    kind = next((sketch.kind for _, sketch in column if sketch.kind != "empty"), "numbers")
    if kind == "record":
        return _rules_for_record(column, path, found)
    if kind == "list":
        rule = _rule_for_list(column, path, found, needs_rule=is_sequence)
    elif kind == "numbers":
        rule = rule_for_numbers(column, path, found)
    else:
        found.add_field(column, path)
        rule = None
    return {(): rule} if rule else {}


def _is_sequence(sketches: list[Sketch]) -> bool:
    """Whether what Collate takes for a record holds items of one kind, and any number of them."""
    records = [s for s in sketches if s.kind == "record" and s.cls in (tuple, list)]
    if not records:
        return False
    items = {(p.kind == "other", len(p.shape)) for s in records for p in s.parts.values()}
    lengths = {sketch.shape[0] for sketch in sketches if sketch.cls in (tuple, list)}
    return len(items) == 1 and (len(lengths) > 1 or max(lengths) > MANY_ITEMS)


def _as_list(sketch: Sketch) -> Sketch:
    return dataclasses.replace(sketch, kind="list") if sketch.kind == "record" else sketch


def _as_record(sketch: Sketch) -> Sketch:
    """(1, 2) among tuples such as (1, 0.5) is a record like them."""
    if sketch.kind != "numbers" or sketch.cls not in (tuple, list):
        return sketch
    number = dataclasses.replace(sketch, shape=(), cls=float if sketch.largest else int)
    return Sketch("record", sketch.cls, parts=dict.fromkeys(range(sketch.shape[0]), number))


def _of_one_kind(column: Column, path: Path, found: Findings) -> Column:
    def kind(sketch: Sketch) -> Any:
        return (record_kind(sketch.cls) or list) if sketch.kind == "record" else sketch.kind

    kinds = [kind(s) for _, s in column if s.kind != "empty" and s.cls is not type(None)]
    if set(kinds) <= {"other"}:  # kept in a list, where anything goes
        return [
            (index, dataclasses.replace(s, kind="other")) for index, s in column if kinds
        ] or column
    usual = commonest(kinds)[0]
    example = next(sketch for _, sketch in column if kind(sketch) == usual)

    def complaint(sketch: Sketch) -> str | None:
        if kind(sketch) == usual or (sketch.kind == "empty" and usual in ("numbers", "list")):
            return None
        return (
            f"is {_describe(sketch)}, where the others are {_describe(example)}. Return one kind."
        )

    return found.without_odd(column, path, complaint)


def _describe(sketch: Sketch) -> str:
    if sketch.kind == "list":
        return f"a list of {'/'.join(sorted({p.cls.__name__ for p in sketch.parts.values()}))}"
    return "None" if sketch.cls is type(None) else f"of type {sketch.cls.__name__}"


def _rules_for_record(column: Column, path: Path, found: Findings) -> Rules:
    cls = column[0][1].cls
    if dataclasses.is_dataclass(cls) and not hasattr(cls, "pin_memory"):
        found.note(
            path,
            f"is a dataclass, which pin_memory=True skips silently. Give {cls.__name__} a "
            "pin_memory() method.",
        )
    rules: Rules = {}
    for key in dict.fromkeys(key for _, sketch in column for key in sketch.parts):
        have = [(index, sketch.parts[key]) for index, sketch in column if key in sketch.parts]
        lack = [index for index, sketch in column if key not in sketch.parts]
        if len(lack) > len(have):
            text = f"has the key {key!r}, which the others lack. Give it to all, or to none."
            found.problem((*path, key), (index for index, _ in have), text)
            continue
        found.problem((*path, key), lack, f"the key {key!r} is missing. Give it a default.")
        rules |= {
            (key, *below): rule for below, rule in rules_for(have, (*path, key), found).items()
        }
    return rules


def _rule_for_list(column: Column, path: Path, found: Findings, needs_rule: bool) -> AnyRule | None:
    items = [(index, item) for index, sketch in column for item in sketch.parts.values()]
    kinds = {item.kind for _, item in items if item.cls is not type(None)}
    if kinds == {"numbers"} and all(
        item.kind == "numbers" and item.shape == items[0][1].shape for _, item in items
    ):
        if (
            max(sketch.shape[0] for _, sketch in column) > MANY_ITEMS
            and items[0][1].cls is torch.Tensor
        ):
            found.note(
                path,
                "is a list of many tensors. Sent from a worker one by one, each takes a file "
                "descriptor (Too many open files), so they are joined into one.",
            )
        rule = rule_for_numbers(
            [(index, _stacked(sketch)) for index, sketch in column], path, found
        )
        return rule or (Stack() if needs_rule else None)

    found.add_field(column, path)
    if "other" in kinds or not any(map(_holds_numbers, (item for _, item in items))):
        return Pack(Keep()) if needs_rule else None
    inner = rules_for(items, (*path, ITEMS), found)
    return Pack(inner.get(()) or (as_collate(inner) if "record" in kinds else Stack()))


def _holds_numbers(sketch: Sketch) -> bool:
    return sketch.kind == "numbers" or any(map(_holds_numbers, sketch.parts.values()))


def _stacked(sketch: Sketch) -> Sketch:
    """A list of numbers of one shape, as the tensor that it becomes."""
    items = list(sketch.parts.values())
    if not items:
        return sketch
    return Sketch(
        "numbers",
        sketch.cls,
        (len(items), *items[0].shape),
        promote(item.dtype for item in items if item.dtype),
        max(item.largest for item in items),
        traits=tuple({trait for item in items for trait in item.traits} - {"all ignored"}),
    )
