"""Recognise a loss's targets, which must be padded with its ignore index, since 0 is a class."""

import functools
import re
from collections.abc import Hashable

import torch
from torch import Tensor

from .dtypes import is_whole
from .errors import Place

IGNORE = -100
ID_DTYPES = (torch.int64, torch.int32)  # in narrower ones, -100 is likelier a measurement

_TARGET = re.compile(r"\b(label|lbl|target|tag|class(es)?|y|gt|seg|segmentation|annotation)s?\b")
# Beside a target's name, these make it something about the target, as in "label_mask".
_ABOUT = re.compile(r"\b(mask|weight|len|length|count|box(es)?|span|offset|position|in|input)s?\b")


class DefaultZero(int):
    """The pad value when none is given. It is 0, but the user didn't ask for that."""


DEFAULT_ZERO = DefaultZero()


def words_of(path: tuple[Hashable, ...]) -> str:
    """The field's own key, as lower-case words."""
    key = next((k for k in reversed(path) if isinstance(k, str) and k != "*"), "")
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]+", " ", key).lower()


@functools.lru_cache(256)
def names_a_target(path: tuple[Hashable, ...], varying_dims: int) -> bool:
    words = words_of(path)
    return bool(_TARGET.search(words)) and (varying_dims > 1 or not _ABOUT.search(words))


def holds_ignore_index(tensor: Tensor) -> bool:
    """Whether these are ids among which -100 is the only negative value."""
    if tensor.dtype not in ID_DTYPES or not tensor.numel():
        return False
    if type(tensor) is not Tensor or tensor.is_meta or torch.compiler.is_compiling():
        return False  # there are no values to read
    ids = tensor.numpy(force=True)
    lowest = ids.item(ids.argmin())  # which has far less overhead than min()
    return lowest == IGNORE and bool(((ids == IGNORE) | (ids >= 0)).all())


def check_no_targets(values: Tensor, padded_dims: int, is_map: bool, place: Place) -> None:
    """For a `Pad` with no value. `is_map` says that the samples have no channels."""
    dtype = values.dtype
    if not is_whole(dtype) or dtype == torch.bool:
        return
    if holds_ignore_index(values):
        evidence = f"the only negative value is {IGNORE}, as in a loss's targets"
    elif is_map and names_a_target(place.path, padded_dims) and _has_no_mask(place):
        evidence = "by their name these integers are a loss's targets, in a plain=True batch"
    else:
        return
    widened = "" if dtype.is_signed else " with dtype=torch.int64"
    raise place.error(
        f"{evidence}, and Pad has no value.",
        f"use Pad({IGNORE}){widened}, which cross_entropy leaves out, or Pad(0) if 0 is meant.",
        cause="Padded with 0, every padded position would count as class 0.",
    )


def _has_no_mask(place: Place) -> bool:
    """Whether the loss will see nothing but the values. transformers takes no mask for `labels`."""
    if place.masked is None:
        return False
    return place.dotted not in place.masked or place.path[-1:] == ("labels",)
