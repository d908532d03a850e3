"""Try the advised collate function on real samples, and write its plain form."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from .._core.advice.calls import Call, written
from .._core.advice.findings import Findings
from ..collate import Collate, build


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
