"""A call of a model as its caller sees it: what goes in, and what the script calls that model."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import children
from .places import owner_of


def named_arguments(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    """Copies of the call's tensors, by the names that `masks=` has for them, as in "batch.ids"."""
    try:
        parameters = list(inspect.signature(model.forward).parameters.values())
    except (TypeError, ValueError):  # TorchScript
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += map(str, range(len(names), len(args)))
    arguments = {}
    for name, value in _named_values(dict(zip(names, args, strict=False)) | kwargs):
        if _may_be_lengths(value):
            arguments[name] = torch.tensor(value, dtype=torch.int64, device="cpu")
        elif type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
            arguments[name] = value.detach().to("cpu", copy=True)
    return arguments


def _named_values(parts: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in parts.items():
        yield f"{prefix}{key}", value
        yield from _named_values(children(value) or {}, f"{prefix}{key}.")


def _may_be_lengths(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(x) is int and 0 <= x < 2**63 for x in value)


def name_in_script(model: nn.Module) -> str:
    """Such as "net" or "self.encoder", in the outermost running function that has a name for it."""
    for frame in reversed(_frames_of("user")):
        variables = dict(frame.f_locals)
        names = [name for name, value in variables.items() if value is model and name != "self"]
        for name, owner in variables.items():
            names += [name + path for path in _paths_to(model, owner, name)]
        if names:
            return names[0]
    return "model"


def running_methods(model: nn.Module) -> dict[str, list[str]]:
    """Those of the model that lead to this call, outermost first, and the names of their tensors.

    A library's method with no tensors is left out, since Lightning's only run a closure.
    """
    methods = {}
    for frame in reversed(_frames_of("user", "library")):
        names, _, keywords, variables = inspect.getargvalues(frame)
        if variables.get("self") is not model:
            continue
        arguments = {name: variables.get(name) for name in [*names, keywords] if name}
        arguments.pop("self", None)
        tensors = [name for name, x in _named_values(arguments) if isinstance(x, Tensor)]
        if tensors or owner_of(frame.f_code.co_filename) == "user":
            methods[frame.f_code.co_name] = tensors
    return methods


def _frames_of(*owners: str) -> list[FrameType]:
    """The innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if owner_of(frame.f_code.co_filename) in owners:
            frames.append(frame)
        frame = frame.f_back
    return frames


def _paths_to(model: nn.Module, owner: Any, owners_name: str) -> list[str]:
    """Such as ".layers[0]"."""
    if issubclass(type(owner), nn.Module):
        names = [name for name, part in owner.named_modules() if name and part is model]
    elif owners_name == "self":
        names = [name for name, value in getattr(owner, "__dict__", {}).items() if value is model]
    else:
        return []
    return ["".join(map(_step, name.split("."))) for name in names]


def _step(key: str) -> str:
    if key.isidentifier():
        return f".{key}"
    return f"[{key}]" if key.isdigit() else f'["{key}"]'
