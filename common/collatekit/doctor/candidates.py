"""Try the advised collate function on real samples, and write its plain form."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._core.advice.calls import Call, as_collate, written
from .._core.advice.findings import ITEMS, Findings
from .._core.errors import CollateError, Place
from .._core.nested import Path
from ..collate import Collate, build
from .reading import Failure
from .sending import why_unpicklable, why_unsendable

_KNOWN_PACKAGES = ("builtins", "collections", "numpy", "pandas", "PIL")


def try_on_samples(
    call: Call, samples: dict[int, Any], batch_size: int, found: Findings
) -> Call | None:
    """Collate the sound samples as a worker would, and return the call that did it, if any."""
    if not samples:
        return None
    indices, values = list(samples), list(samples.values())
    try:
        batch = build(call).collate(values, Place(name=lambda i: f"sample {indices[i]}"))
    except CollateError as error:
        found.loader_problem(f"No rule was found: {Failure.clip(str(error))}")
        return None
    except Exception as error:  # raised by another library's type, as it is stacked or rebuilt
        if not _keep_foreign_field(found, error):
            found.loader_problem(f"No rule was found: {Failure(error).text}")
            return None
        return try_on_samples(as_collate(found.rules, **call.settings), samples, batch_size, found)

    collate = build(call)
    if why_unpicklable(batch):
        culprits = [index for index in indices if why_unpicklable(collate([samples[index]]))]
        found.problem((), culprits, f"its batch {why_unsendable(batch)}")
    elif reason := why_unsendable(collate(values[:batch_size])):
        found.loader_problem(f"A batch {reason}")
    return call


def _keep_foreign_field(found: Findings, error: Exception) -> bool:
    """Give Keep to the innermost field of a foreign type. False if none is left to give it to."""
    types: dict[Path, type] = {path: column[0][1].cls for path, column in found.columns.items()}
    types |= found.records
    kept = [path for path, rule in found.rules.items() if rule.name == "Keep"]
    for path in sorted(types, key=len, reverse=True):
        cls = types[path]
        is_known = cls is Tensor or cls.__module__.partition(".")[0] in _KNOWN_PACKAGES
        if is_known or ITEMS in path or any(_is_within(path, outer) for outer in kept):
            continue
        found.rules = {p: rule for p, rule in found.rules.items() if not _is_within(p, path)}
        found.rules[path] = Call("Keep")
        found.note(
            path,
            f"holds {cls.__name__} objects, which stay a list, since batching raised "
            f"{Failure(error).text.rstrip('.')}. For tensors, return plain ones from __getitem__.",
        )
        return True
    return False


def _is_within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer


def plain_collate(call: Call, samples: list[Any], found: Findings) -> Collate | None:
    """The same with plain=True, for a script that expects the samples' structure and tensors."""
    if not any(rule.name in ("Pad", "Pack", "Maybe") for rule in found.rules.values()):
        return None
    settings = call.settings | {"plain": True, "masks": _needed_masks(found)}
    collate: Collate = build(replace(call, settings=settings))
    try:
        collate(samples)
    except Exception:
        return None
    return collate


def _needed_masks(found: Findings) -> dict[Hashable, str]:
    """A new key may break `model(**batch)`, so a mask is added only where it can't be missed."""
    masks = {}
    for path, rule in found.rules.items():
        parent = path[:-1]
        if not path or not issubclass(found.records.get(parent, object), Mapping):
            continue  # only a dict has room for a mask
        if rule.name == "Pack":  # nothing else would tell where a sample ends
            name = f"{path[-1]}_mask"
        elif rule.name == "Pad" and path[-1] == "input_ids":
            name = "attention_mask"
        else:
            continue
        if name not in found.keys[parent]:
            masks[written(path)] = name
    return masks
