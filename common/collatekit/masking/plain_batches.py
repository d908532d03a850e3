"""`masks=`: find the padded arguments of a plain call, and make a `Padded` of each.

masks={"x": "mask"}       x has the sizes that the argument `mask` shows, [B, *padded dims]
masks={"x": "lengths"}    x has those lengths, [B], and its padding on the right
masks={"y": "x"}          y has the sizes of x, which has an entry of its own
masks={"y": -100}         y is [B, L], and padded with that value
masks={"z": None}         z isn't padded, whatever its shape
"""

import inspect
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._core.errors import CollateError
from .._core.nested import children
from .._core.reading_masks import dims_that_fit, without_broadcast_dims
from .._core.records import rebuild
from ..containers import Padded
from .plain_sizes import by_lengths, by_mask, by_pad_value, has_padding
from .table import Call, Func, UnsupportedOperation

Masks = dict[str, str | float | None]
Name = tuple[str, ...]  # an argument, and the keys that lead to a value inside it


def checked_masks(masks: Any) -> Masks:
    example = 'as in masks={"input_ids": "attention_mask", "labels": -100}'
    if not isinstance(masks, Mapping) or all(source is None for source in masks.values()):
        raise ValueError(f"masks={masks!r} names no mask.\nFix: give a dict, {example}.")
    for name, source in masks.items():
        if not (isinstance(name, str) and isinstance(source, str | numbers.Real | None)):
            raise ValueError(
                f"masks= has a {type(source).__name__} for {name!r}.\n"
                f"Fix: map an argument's name to its mask's name or its pad value, {example}."
            )
        followed = [name]
        while isinstance(source, str) and source in masks:
            if source in followed or masks[source] is None:
                raise ValueError(
                    f'masks= gives "{name}" the sizes of "{source}", which has none.\n'
                    f"Fix: name its mask, {example}. A mask itself needs no entry."
                )
            followed.append(source)
            source = masks[source]
    return dict(masks)


def written(masks: Masks) -> str:
    """As it would stand in the user's script."""
    return f"masks={masks!r}".replace("'", '"')


def masks_not_taken(masks: Masks, signature: inspect.Signature) -> list[str]:
    """The masks that only the wrapper takes, since the function has no such parameter."""
    parameters = signature.parameters
    names = [source for source in masks.values() if isinstance(source, str)]
    return [n for n in dict.fromkeys(names) if n.isidentifier() and n not in parameters]


class PlainBatch:
    """One call of `function`, whose arguments can be looked up by the names in `masks`."""

    def __init__(self, function: Func, call: Call, masks: Masks) -> None:
        self.function, self.call, self.masks = function, call, masks
        self._signature = inspect.signature(function)
        self._positions = _position_names(self._signature, len(call[0]))
        arguments = dict(zip(self._positions, call[0], strict=True)) | call[1]
        self._values = dict(_named_values(arguments, ()))
        # For each tensor that `masks` names, the key of its entry.
        self._entries = {
            name: key
            for key in sorted(masks, key=len)  # so that "query.ids" wins over "ids"
            for name, value in self._values.items()
            if isinstance(value, Tensor) and _ends_with(name, key)
        }
        self._batches: dict[Name, Padded] = {}

    @property
    def is_named(self) -> bool:
        """Whether the call has a plain tensor that `masks` says is padded, and not just labels."""
        inputs = [key for key, source in self.masks.items() if isinstance(source, str)]
        if inputs and not any(map(self._is_given, inputs)):
            return False
        return any(self.masks[key] is not None for key in self._entries.values())

    @property
    def has_a_mask(self) -> bool:
        """Whether the call has any of the masks, or needs none."""
        sources = {source for source in self.masks.values() if isinstance(source, str)}
        names = sources - self.masks.keys()
        given = [name for name, value in self._values.items() if value is not None]
        return not names or any(_ends_with(name, mask) for name in given for mask in names)

    @property
    def may_be_padded(self) -> bool:
        """Whether the call has a tensor of several rows, other than those named with None."""
        unpadded = [name for name, key in self._entries.items() if self.masks[key] is None]
        tensors = {name: x for name, x in self._values.items() if isinstance(x, Tensor)}
        return any(x.dim() > 1 and len(x) > 1 for n, x in tensors.items() if n not in unpadded)

    def with_padded(self, not_padded: set[tuple[Name, int]]) -> Call:
        """The call, with a `Padded` for each named tensor and for its mask.

        `not_padded` keeps, from call to call, the unnamed tensors that have been seen to have
        another shape than the padded ones.
        """
        for name in self._entries:
            self._batch(name)
        self._check_unnamed(not_padded)
        self._check_unused_masks()
        args, kwargs = self.for_the_function()
        return (
            tuple(self._replaced(x, (n,)) for n, x in zip(self._positions, args, strict=True)),
            {name: self._replaced(x, (name,)) for name, x in kwargs.items()},
        )

    def for_the_function(self) -> Call:
        """The plain call, without the masks that the function doesn't take."""
        args, kwargs = self.call
        if any(p.kind is p.VAR_KEYWORD for p in self._signature.parameters.values()):
            return args, kwargs
        dropped = masks_not_taken(self.masks, self._signature)
        return args, {name: x for name, x in kwargs.items() if name not in dropped}

    def other_readings(self) -> Iterator["PlainBatch"]:
        """The same call, where a tensor that names its pad value names a mask of its shape."""
        for name, key in self._entries.items():
            if isinstance(self.masks[key], numbers.Real):
                for other in self._batches_like(self._values[name]):
                    if isinstance(source := self._source_like(other), str) and source != key:
                        yield PlainBatch(self.function, self.call, self.masks | {key: source})

    def _batch(self, name: Name) -> Padded | None:
        """The `Padded` for a named tensor, or None if it has no padding to take away."""
        if name in self._batches:
            return self._batches[name]
        data, source = self._values[name], self.masks[self._entries[name]]
        try:
            if isinstance(source, str):
                batch = self._by_argument(name, data, source)
            elif source is not None and data.dim() > 1:
                batch = by_pad_value(data, source, self._inputs())
            else:
                return None
        except CollateError as error:
            entry = written({self._entries[name]: source})
            raise UnsupportedOperation(f'for "{_dotted(name)}", with {entry}: {error}') from None
        if batch is not None:
            self._batches[name] = batch
        return batch

    def _by_argument(self, name: Name, data: Tensor, source: str) -> Padded | None:
        place = self._find(source, near=name)
        if place is None:
            if len(data) == 1:  # one sample with no mask is all real
                return None
            fix = "A tokenizer or a feature extractor gives one with return_attention_mask=True."
            if source in self.masks:  # as when Trainer keeps the labels, to smooth them
                fix = "Or give its own pad value."
            raise CollateError(
                f'the call has no "{source}". It has {self._tensor_names()}.\n'
                f"Fix: pass it, or name a mask that the call has. {fix}"
            )
        value = self._batch(place) if place in self._entries else self._values[place]
        if value is None:
            return None
        if isinstance(value, Padded):
            return by_mask(data, value.mask)
        value = torch.as_tensor(value)
        if value.dim() == 1:
            return by_lengths(data, value)
        mask = without_broadcast_dims(data, value)
        batch = by_mask(data, mask)
        # The model gets the mask in its own shape. These count from the dim after the batch.
        dims = [dim for dim, n in enumerate(value.shape[1:]) if n > 1 or mask is value]
        self._batches[place] = Padded(value, batch.sizes, tuple(dims), batch.side)
        return batch

    def _inputs(self) -> list[Padded]:
        """The batches that are known so far, and all that have a mask or lengths."""
        for name, key in self._entries.items():
            source = self.masks[key]
            if isinstance(source, str) and source not in self.masks:
                self._batch(name)
        return list(self._batches.values())

    def _find(self, source: str, near: Name) -> Name | None:
        """The argument called `source`. In nested dicts it is the one closest to `near`."""
        for depth in reversed(range(len(near))):
            place = (*near[:depth], *source.split("."))
            if self._values.get(place) is not None:
                return place
        return None

    def _check_unnamed(self, not_padded: set[tuple[Name, int]]) -> None:
        """A padded tensor that isn't named would bring its padding into the model unnoticed."""
        missing: Masks = {}
        for name, x in self._values.items():
            if not isinstance(x, Tensor) or name in self._entries or name in self._batches:
                continue
            alike = self._batches_like(x)
            with_padding = [other for other in alike if has_padding(self._batches[other])]
            if not alike:
                not_padded.add((name, x.dim()))
            elif with_padding and (name, x.dim()) not in not_padded:
                missing[_dotted(name)] = self._source_like(with_padding[0])
        if missing:
            names = " and ".join(f'"{name}"' for name in missing)
            raise UnsupportedOperation(
                f"masks= doesn't name {names}, with the shape of a padded argument.\n"
                f"Fix: use {written(self.masks | missing)}. For targets of their own length, give "
                "the pad value in place of the mask, and for a tensor with no padding give None."
            )

    def _check_unused_masks(self) -> None:
        """A mask whose own argument is missing has come with another, such as `inputs_embeds`."""
        used = {source for key, source in self.masks.items() if self._is_given(key)}
        for source in self.masks.values():
            is_a_mask = isinstance(source, str) and source not in self.masks
            if is_a_mask and source not in used and self._is_given(str(source)):
                raise UnsupportedOperation(
                    f'the call has "{source}", but no argument that it goes with in '
                    f"{written(self.masks)}. It has {self._tensor_names()}.\n"
                    "Fix: name the padded one."
                )

    def _is_given(self, key: str) -> bool:
        given = [name for name, x in self._values.items() if isinstance(x, Tensor | Padded)]
        return any(_ends_with(name, key) for name in given)

    def _batches_like(self, x: Tensor) -> list[Name]:
        named = [name for name in self._batches if name in self._entries]
        return [name for name in named if dims_that_fit(x, self._batches[name]._extent())]

    def _source_like(self, name: Name) -> str:
        """What an entry says, to give a tensor the sizes of this named one."""
        key = self._entries[name]
        source = self.masks[key]
        return source if isinstance(source, str) else key

    def _replaced(self, value: Any, name: Name) -> Any:
        if name in self._batches:
            return self._batches[name]
        if not any(place[: len(name)] == name for place in self._batches):
            return value  # itself, since the model may write to it
        parts = children(value) or {}
        return rebuild(value, {k: self._replaced(x, (*name, str(k))) for k, x in parts.items()})

    def _tensor_names(self) -> str:
        names = [_dotted(name) for name, x in self._values.items() if isinstance(x, Tensor)]
        return ", ".join(f'"{name}"' for name in names) or "no tensor"

    def names_nothing(self) -> UnsupportedOperation:
        return UnsupportedOperation(
            f"the call has no input that is named in {written(self.masks)}. It has "
            f"{self._tensor_names()}.\n"
            "Fix: name the padded one. For a batch with no padding, call the model itself."
        )

    def method_is_not_covered(self, method: str) -> UnsupportedOperation:
        return UnsupportedOperation(
            f"{method}() would run the model's layers unmasked. It has {self._tensor_names()}, "
            f"and no argument of {written(self.masks)} with its mask.\n"
            "Fix: pass the mask, add an entry with this method's names, or move those layers into "
            "forward. For a batch with no padding, call the method on the model itself."
        )


def _position_names(signature: inspect.Signature, count: int) -> list[str]:
    """The names of the first `count` parameters. What goes to `*args` is named by its place."""
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] + [str(place) for place in range(len(names), count)]


def _named_values(parts: Mapping[Any, Any], prefix: Name) -> Iterator[tuple[Name, Any]]:
    for key, value in parts.items():
        name = (*prefix, str(key))
        yield name, value
        yield from _named_values(children(value) or {}, name)


def _ends_with(name: Name, key: str) -> bool:
    parts = tuple(key.split("."))
    return name[-len(parts) :] == parts


def _dotted(name: Name) -> str:
    return ".".join(name)
