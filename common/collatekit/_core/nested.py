"""Walk a nested batch, or a model's arguments or output.

`children` alone decides what is opened: lists, tuples, namedtuples, mappings (so transformers'
`BatchEncoding` and `ModelOutput` too), dataclasses, attrs classes and pydantic models. All else is
a leaf. So are `Padded`, `Packed` and `PackedSequence`, whose tensors only make sense together:

    {"x": Padded, "meta": (tensor, "a")}    leaves     [Padded, tensor, "a"]
                                            paths      ("x",), ("meta", 0), ("meta", 1)
                                            data_of    [Padded.data, tensor]
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .records import Container, fields_of, is_from, rebuild, record_kind

Path = tuple[Hashable, ...]  # the keys that lead to a value


def children(value: Any) -> Mapping[Any, Any] | None:
    """What a list or a record holds, by key, or None if `value` is a leaf."""
    cls = type(value)
    if cls is dict:
        return value
    # A pandas Series is a record only as a sample, since it can't be rebuilt as it was.
    if issubclass(cls, list) or (record_kind(cls) and not is_from(cls, "pandas", "Series")):
        return fields_of(value)
    return None


def leaves(value: Any) -> list[Any]:
    parts = children(value)
    if parts is None:
        return [value]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def leaves_with_paths(
    value: Any, path: Path = (), closed: tuple[type, ...] = ()
) -> Iterator[tuple[Path, Any]]:
    """Each leaf, with its path from `path` on. An instance of `closed` counts as a leaf."""
    parts = None if isinstance(value, closed) else children(value)
    if parts is None:
        yield path, value
    else:
        for key, part in parts.items():
            yield from leaves_with_paths(part, (*path, key), closed)


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """The same structure, of the same types, with `function(leaf)` in place of each leaf."""
    parts = children(value)
    if parts is None:
        return function(value)
    return rebuild(value, {key: mapped(part, function) for key, part in parts.items()})


def data_of(value: Any) -> list[Tensor]:
    """The tensors that hold the samples' values. Sizes, offsets and `batch_sizes` are left out."""
    found = []
    for leaf in leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif isinstance(leaf, PackedSequence):
            found.append(leaf.data)
        elif isinstance(leaf, Container):
            found += data_of(leaf._contents())
    return found


def map_data(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """The same structure, with `function` applied to each of the tensors that `data_of` lists."""

    def changed(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=function(leaf.data))
        if isinstance(leaf, Container):
            return leaf._with_contents(map_data(leaf._contents(), function))
        return function(leaf) if isinstance(leaf, Tensor) else leaf

    return mapped(value, changed)


def map_method(value: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """The same structure, after calling the method `name`, such as "to", on each leaf that has it.

    So each leaf decides for itself, and a `PackedSequence` keeps its `batch_sizes` on the CPU.
    """

    def called(leaf: Any) -> Any:
        method = None if isinstance(leaf, type) else getattr(leaf, name, None)
        return method(*args, **kwargs) if callable(method) else leaf

    return mapped(value, called)


def tensor_attributes(leaf: Any) -> dict[str, Tensor]:
    """The tensors in an object that isn't opened, such as a batch class of the user's own."""
    return {name: x for name, x in getattr(leaf, "__dict__", {}).items() if isinstance(x, Tensor)}


def output_name(path: Path) -> str:
    """How a message names a part of a model's output, as in `output['logits'][0]`."""
    return "output" + "".join(f"[{key!r}]" for key in path)
