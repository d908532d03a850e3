"""Take records (mappings, tuples, classes of fields, pandas rows) apart, and rebuild them."""

import copy
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .lightning import count_as_samples
from .torch_private import register_container


class Kept(list[Any]):
    """A list with one entry per sample. The type tells `uncollate` that it is no list of fields."""

    def __init__(self, values: Iterable[Any] = ()) -> None:
        super().__init__(values)
        if not torch.compiler.is_compiling():
            count_as_samples(Kept)  # here, since Lightning may be imported after this module

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return Kept, (list(self),)  # the one form of a list subclass that torch.load allows


class Container:
    """A field of a batch that knows its own samples: `Padded` or `Packed`."""

    unbind: Callable[..., list[Any]]
    _contents: Callable[..., Any]
    _with_contents: Callable[..., Any]
    _plain_mask: Callable[..., torch.Tensor]
    _absent: str | None = None  # the field's dotted path, if it is a `Maybe` that no sample has


register_container(Kept, lambda kept: (dict(enumerate(kept)), None), lambda parts, _: Kept(parts))
torch.serialization.add_safe_globals([Kept])


def is_from(cls: type, module: str, name: str) -> bool:
    """Whether `cls` is `module.name`, without importing a package that the user doesn't use."""
    loaded = sys.modules.get(module)
    return loaded is not None and issubclass(cls, getattr(loaded, name, ()))


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_attrs(cls: type) -> bool:
    return hasattr(cls, "__attrs_attrs__")


def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "__pydantic_fields_set__") and hasattr(cls, "model_copy")


def is_record_on_request(cls: type) -> bool:
    """Such objects are often metadata, so inside a sample they stay whole unless a rule enters."""
    return is_attrs(cls) or is_pydantic(cls)


def is_number_series(value: Any) -> bool:
    """A pandas Series of numbers over time or position. One with named entries is a row."""
    if not is_from(type(value), "pandas", "Series"):
        return False
    return value.dtype.kind in "biufc" and value.index.inferred_type != "string"


def record_kind(cls: type) -> type | None:
    """What two records must share to be batched together, or None if `cls` is no record."""
    if cls in (torch.Tensor, str, int, float):  # the usual values, which need none of the tests
        return None
    if issubclass(cls, Mapping) or is_from(cls, "pandas", "Series"):
        return dict
    if is_namedtuple(cls) or dataclasses.is_dataclass(cls) or is_record_on_request(cls):
        return None if issubclass(cls, Container | PackedSequence) else cls
    return tuple if issubclass(cls, tuple) else None


def fields_of(record: Any) -> Mapping[Any, Any]:
    """A record's values by key. A list counts as a record here."""
    if isinstance(record, Mapping):
        return record
    if is_namedtuple(type(record)):
        return dict(zip(record._fields, record, strict=True))
    if isinstance(record, tuple | list):
        return dict(enumerate(record))
    if is_from(type(record), "pandas", "Series"):
        return dict(zip(record.index, record.to_numpy(), strict=True))
    if is_pydantic(type(record)):
        return vars(record) | (record.model_extra or {}) | (record.__pydantic_private__ or {})
    declared = record.__attrs_attrs__ if is_attrs(type(record)) else dataclasses.fields(record)
    names = [field.name for field in declared if hasattr(record, field.name)]
    return {name: getattr(record, name) for name in names} | getattr(record, "__dict__", {})


def rebuild(like: Any, fields: dict[Any, Any]) -> Any:
    """A record of the same type as `like` that holds `fields`. A pandas row becomes a dict."""
    cls = type(like)
    if cls is dict:
        return fields
    if isinstance(like, Mapping):
        return _rebuild_mapping(like, fields)
    if is_namedtuple(cls):
        return cls._make(fields.values())
    if isinstance(like, tuple):
        return tuple(fields.values())
    if isinstance(like, list):
        return Kept(fields.values()) if cls is Kept else list(fields.values())
    if dataclasses.is_dataclass(like) or is_attrs(cls):
        # Not through __init__: its checks and conversions are written for one sample.
        record = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(record, name, value)
        return record
    if is_pydantic(cls):
        private = {name: fields[name] for name in like.__pydantic_private__ or ()}
        # A copy isn't validated either.
        record = like.model_copy(update={k: v for k, v in fields.items() if k not in private})
        for name, value in private.items():
            setattr(record, name, value)
        return record
    return fields


def _rebuild_mapping(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, defaultdict):
        return type(like)(like.default_factory, fields)
    for build in (lambda: type(like)(fields), lambda: type(like)(**fields)):
        try:
            mapping = build()
        except (TypeError, ValueError):
            continue
        if len(mapping) == len(fields) and all(mapping.get(k) is v for k, v in fields.items()):
            return mapping
    # Copy only dicts: a copy of any other mapping may share its contents.
    if not isinstance(like, dict):
        return fields
    mapping = copy.copy(like)
    for key, value in fields.items():
        mapping[key] = value
    return mapping
