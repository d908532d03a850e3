"""Tell targets from inputs: 0 is a class, so targets are padded with the losses' ignore index."""

import re

import torch

from ..dtypes import is_whole, promote
from .calls import Path, dotted
from .findings import ITEMS, Findings
from .sketch import IGNORE

_TARGET = re.compile(r"\b(label|lbl|target|tag|class(es)?|y|gt|seg|segmentation|annotation)s?\b")
# Beside a target's name, these make it something about the target, as in "label_mask".
_ABOUT = re.compile(r"\b(mask|weight|len|length|count|box(es)?|span|offset|position|in|input)s?\b")
_INPUT = re.compile(r"\b(input|source|src|x|attention|pad|padding|pixel|valid|position|type)s?\b")


def pad_targets(found: Findings) -> None:
    may_be = []
    for path, (call, dims) in found.pads.items():
        sketches = [sketch for _, sketch in found.columns[path] if 0 not in sketch.shape]
        dtype, name = promote(sketch.dtype for sketch in sketches if sketch.dtype), _name(path)
        if not is_whole(dtype) or dtype == torch.bool:
            continue
        # A map has no channels. An int64 image, or a colour one called "target", isn't one.
        is_map = all(
            s.shape[d] == 1 for s in sketches for d in range(len(s.shape)) if d not in dims
        )
        if len(dims) > 1 and not is_map:
            continue
        if (
            any("ignored" in sketch.traits for sketch in sketches)
            or (_TARGET.search(name) and (len(dims) > 1 or not _ABOUT.search(name)))
            or (_labels_an_image(path, found) and (dtype == torch.int64 or "mask" in name))
        ):
            call.settings = {"value": IGNORE, **call.settings}
            if dtype != torch.int64:  # as the losses want it, and uint8 can't hold -100
                call.settings["dtype"] = torch.int64
            found.note(
                path,
                f"holds targets, so it is padded with {IGNORE}, which cross_entropy leaves out. "
                "Before it goes into an embedding, fill its padding with a real id.",
            )
        elif is_map and not _INPUT.search(name) and len(found.columns) > 1:
            may_be.append(path)
    for path in may_be:
        found.note(path, f"is padded with 0. If it is a loss's target, give it value={IGNORE}.")


def _name(path: Path) -> str:
    """The field's own key, as lower-case words."""
    key = next((k for k in reversed(path) if isinstance(k, str) and k != ITEMS), dotted(path))
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]+", " ", key).lower()


def _labels_an_image(path: Path, found: Findings) -> bool:
    if len(found.pads[path][1]) < 2 or _INPUT.search(_name(path)):
        return False
    own = found.sizes(path).items()
    return any(own & found.sizes(other).items() for other in found.pads if other != path)
