"""Tell targets from inputs: 0 is a class, so targets are padded with the losses' ignore index."""

import re

import torch

from ..dtypes import is_whole, promote
from ..ignoring import IGNORE, names_a_target, words_of
from .calls import Path
from .findings import Findings

_INPUT = re.compile(r"\b(input|source|src|x|attention|pad|padding|pixel|valid|position|type)s?\b")


def pad_targets(found: Findings) -> None:
    may_be = []
    for path, (call, dims) in found.pads.items():
        sketches = [sketch for _, sketch in found.columns[path] if 0 not in sketch.shape]
        dtype, name = promote(sketch.dtype for sketch in sketches if sketch.dtype), words_of(path)
        if not is_whole(dtype) or dtype == torch.bool:
            continue
        # A map has no channels. An int64 image, or a colour one called "target", isn't one.
        is_map = all(
            s.shape[d] == 1 for s in sketches for d in range(len(s.shape)) if d not in dims
        )
        holds_ignore = any("ignored" in sketch.traits for sketch in sketches)
        if len(dims) > 1 and not (is_map or holds_ignore):
            continue
        if (
            holds_ignore
            or names_a_target(path, len(dims))
            or (_labels_an_image(path, found) and (dtype == torch.int64 or "mask" in name))
        ):
            call.settings = {"value": IGNORE, **call.settings}
            if dtype != torch.int64:  # as the losses want it, and uint8 can't hold -100
                call.settings["dtype"] = torch.int64
            found.note(
                path,
                f"holds targets, so the rule pads with {IGNORE}, which cross_entropy leaves out. "
                "Before it goes into an embedding, fill its padding with a real id.",
            )
        elif is_map and not _INPUT.search(name) and len(found.columns) > 1:
            may_be.append(path)
    for path in may_be:
        found.note(path, f"is padded with 0. If it is a loss's target, give it value={IGNORE}.")


def _labels_an_image(path: Path, found: Findings) -> bool:
    if len(found.pads[path][1]) < 2 or _INPUT.search(words_of(path)):
        return False
    own = found.sizes(path).items()
    return any(own & found.sizes(other).items() for other in found.pads if other != path)
