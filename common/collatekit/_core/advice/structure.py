"""Walk the samples' sketches as `Collate` would walk the samples, and choose the rules."""

import dataclasses
import os
from typing import Any

import torch

from ..dtypes import promote
from ..records import is_from, is_record_on_request, record_kind
from .calls import Call, Path, Rules, as_collate, dotted
from .dims import commonest
from .findings import ITEMS, Column, Findings
from .numeric import rule_for_numbers
from .sketch import Sketch

MANY_ITEMS = 32  # a record of more fields than this, all alike, is really a sequence


def rules_for(column: Column, path: Path, found: Findings) -> Rules:
    """The rules that the field at `path` needs, by their paths within it."""
    is_sequence = _is_sequence([sketch for _, sketch in column])
    if is_sequence or any(s.kind == "list" and _holds_numbers(s) for _, s in column):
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
        found.columns[path] = column
        rule = Call("Keep") if _note_objects(column, path, found) else None
    return {(): rule} if rule else {}


def _is_ordered(sketch: Sketch) -> bool:
    return sketch.cls in (tuple, list) or is_from(sketch.cls, "pandas", "Series")


def _is_sequence(sketches: list[Sketch]) -> bool:
    """Whether what Collate takes for a record holds items of one kind, and any number of them."""
    ordered = list(filter(_is_ordered, sketches))
    records = [sketch for sketch in ordered if sketch.kind == "record"]
    if not records:
        return False
    items = {(p.kind == "other", p.kind == "record") for s in records for p in s.parts.values()}
    lengths = {s.shape[0] if s.shape else len(s.parts) for s in ordered}
    if len(items) != 1:
        return False
    if records[0].cls not in (tuple, list):  # a pandas row, unless the number of labels varies
        return len(lengths) > 1 and items == {(False, False)}
    ranks = {len(p.shape) for s in records for p in s.parts.values() if p.kind == "numbers"}
    among_arrays = any(s.kind == "numbers" and s.shape and not _is_ordered(s) for s in sketches)
    return len(ranks) <= 1 and (among_arrays or len(lengths) > 1 or max(lengths) > MANY_ITEMS)


def _as_list(sketch: Sketch) -> Sketch:
    """An array among lists is a list of its rows: `datasets` stacks a list wherever it can."""
    if sketch.kind == "numbers" and sketch.shape:
        rows: dict[Any, Sketch] = dict.fromkeys(
            range(sketch.shape[0]), dataclasses.replace(sketch, shape=sketch.shape[1:])
        )
        return Sketch("list" if rows else "empty", sketch.cls, sketch.shape[:1], parts=rows)
    if sketch.kind == "record" and _is_ordered(sketch):
        return dataclasses.replace(sketch, kind="list", shape=(len(sketch.parts),))
    return sketch


def _as_record(sketch: Sketch) -> Sketch:
    """(1, 2) among tuples such as (1, 0.5) is a record like them."""
    if sketch.kind != "numbers" or sketch.cls not in (tuple, list):
        return sketch
    is_float = sketch.dtype is not None and sketch.dtype.is_floating_point
    number = dataclasses.replace(sketch, shape=(), cls=float if is_float else int)
    return Sketch("record", sketch.cls, parts=dict.fromkeys(range(sketch.shape[0]), number))


def _of_one_kind(column: Column, path: Path, found: Findings) -> Column:
    def kind(sketch: Sketch) -> Any:
        return (record_kind(sketch.cls) or list) if sketch.kind == "record" else sketch.kind

    kinds = [kind(s) for _, s in column if s.kind != "empty" and s.cls is not type(None)]
    if set(kinds) <= {"other"}:  # kept in a list, where anything goes
        if not kinds:
            return column
        return [(index, dataclasses.replace(sketch, kind="other")) for index, sketch in column]
    usual = commonest(kinds)[0]
    example = next(sketch for _, sketch in column if kind(sketch) == usual)

    def complaint(sketch: Sketch) -> str | None:
        if kind(sketch) == usual or (sketch.kind == "empty" and usual in ("numbers", "list")):
            return None
        fix = "Return one kind"
        if sketch.cls is type(None):
            fix += ", or use Maybe"
        return f"is {_describe(sketch)}, where the others are {_describe(example)}. {fix}."

    return found.without_odd(column, path, complaint)


def _describe(sketch: Sketch) -> str:
    if sketch.kind == "list":
        return f"a list of {'/'.join(sorted({p.cls.__name__ for p in sketch.parts.values()}))}"
    return "None" if sketch.cls is type(None) else f"of type {sketch.cls.__name__}"


def _rules_for_record(column: Column, path: Path, found: Findings) -> Rules:
    found.records[path] = cls = column[0][1].cls
    found.keys[path] = list(dict.fromkeys(key for _, sketch in column for key in sketch.parts))
    rules: Rules = {}
    for key in found.keys[path]:
        have = [(index, sketch.parts[key]) for index, sketch in column if key in sketch.parts]
        lack = [index for index, sketch in column if key not in sketch.parts]
        if dotted((*path, key)) in found.optional:
            have = [(index, sketch) for index, sketch in have if sketch.cls is not type(None)]
            inner = rules_for(have, (*path, key), found) if have else {}
            rules[(key,)] = _maybe(inner, found.columns.get((*path, key)))
            continue
        if len(lack) > len(have):
            text = f"has the key {key!r}, which the others lack. Give it to all, or use Maybe."
            found.problem((*path, key), (index for index, _ in have), text)
            continue
        text = f"the key {key!r} is missing. Give it a default, or use Maybe."
        found.problem((*path, key), lack, text)
        for below, rule in rules_for(have, (*path, key), found).items():
            rules[(key, *below)] = rule
    if is_record_on_request(cls) and path[-1:] not in ((), (ITEMS,)) and not rules:
        return {(): Call("Collate")}
    return rules


def _maybe(inner: Rules, column: Column | None) -> Call:
    """With the shape of what is stacked, for the batches in which no sample has the field."""
    rule = inner.get(())
    if column and column[0][1].kind == "numbers" and (rule is None or rule.name == "Stack"):
        return Call("Maybe", rule or Call("Stack"), {"shape": column[0][1].shape})
    return Call("Maybe", rule or as_collate(inner))


def _rule_for_list(column: Column, path: Path, found: Findings, needs_rule: bool) -> Call | None:
    items = [(index, item) for index, sketch in column for item in sketch.parts.values()]
    first = items[0][1]
    if all(item.kind == "numbers" and item.shape == first.shape for _, item in items):
        if max(sketch.shape[0] for _, sketch in column) > MANY_ITEMS and first.cls is torch.Tensor:
            found.note(
                path,
                "is a list of many tensors. Sent from a worker one by one, each takes a file "
                "descriptor (Too many open files), so they are joined into one.",
            )
        rule = rule_for_numbers([(i, _stacked(sketch)) for i, sketch in column], path, found)
        return rule or (Call("Stack") if needs_rule else None)

    found.columns[path] = column
    kinds = {item.kind for _, item in items if item.cls is not type(None)}
    if "other" in kinds or not any(_holds_numbers(item) for _, item in items):
        _note_objects(items, path, found)
        return Call("Pack", Call("Keep")) if needs_rule else None
    inner = rules_for(items, (*path, ITEMS), found)
    is_record = (*path, ITEMS) in found.records
    return Call("Pack", as_collate(inner) if is_record else inner.get((), Call("Stack")))


def _note_objects(column: Column, path: Path, found: Findings) -> bool:
    """Text and paths are expected to stay a list. Of any other object it has to be said."""
    plain = str, bytes, os.PathLike, type(None)
    objects = [s.cls for _, s in column if s.kind == "other" and not issubclass(s.cls, plain)]
    if objects:
        found.note(
            path,
            f"holds {objects[0].__name__} objects, so it stays a list, and nothing in them is "
            "batched. For tensors, return their arrays from __getitem__ (a DataFrame has "
            "to_numpy()), or give their own library's collate function as the rule.",
        )
    return bool(objects)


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
