"""The module that `masked` returns: `Padded` in, `Ragged` inside, `Padded` out."""

import traceback
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._core import torch_private
from ..batch import map_tensors
from ..containers import Padded
from ..rules import Pad
from .extent import Extent, find, substitute
from .ragged import Ragged, extents_of, filled, track
from .table import Func, UnsupportedOperation, dispatch, named, untracked

# Common after a global pool. Torch reports every tensor among their arguments, so none can escape.
_CHECKED_BY_TORCH = set(named("conv2d linear relu silu sigmoid hardsigmoid hardswish add_"))


def masked(model: nn.Module) -> nn.Module:
    """Make a conv net take a channels-first `Padded` batch, and treat each image as if alone.

    The result shares the model's parameters, under the same names. What it can't make exact
    raises `UnsupportedOperation`.

    >>> net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> images = [torch.rand(3, 5, 9), torch.rand(3, 12, 4)]
    >>> together = masked(net)(Pad(dims=(-2, -1))(images))
    >>> torch.allclose(together[0], net(images[0][None])[0], atol=1e-6)
    True
    """
    if isinstance(model, Masked):
        return model
    for name, module in model.named_modules():
        if torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedOperation(
                f"{_describe(name, module)} is compiled or scripted, which hides its operations.\n"
                "Fix: pass the plain Python module to masked()."
            )
    return Masked(model)


class Masked(torch_private.Alias):
    @property
    def training(self) -> bool:
        return self._wrapped.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_wrapped" in vars(self):
            self._wrapped.training = mode

    def train(self, mode: bool = True) -> "Masked":
        self._wrapped.train(mode)  # which the model may override, to keep BatchNorm frozen
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.state_dict(*args, **kwargs)

    @torch_private.never_compiled  # torch.compile can't follow sizes that live in Python objects
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with untracked():
            args = tuple(_enter(value) for value in args)
            kwargs = {name: _enter(value) for name, value in kwargs.items()}
        guard = _EscapeGuard()
        try:
            with guard, _RouteExtents():
                output = self._wrapped(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, UnsupportedOperation):
                reason = str(error)
                reason = f"Python code {reason}" if reason.startswith("needs") else reason
            elif guard.escaped:  # TorchScript wraps the guard's error in one of its own
                reason = guard.escaped
            elif isinstance(error, TypeError) and "Extent" in str(error):
                reason = f"a size read from a padded dim is used as one number ({error})"
            else:
                raise
            raise UnsupportedOperation(
                f"in {self._innermost_module(error)}: {reason}.\n"
                "Fix: run such images one at a time or at one size, rewrite that step, or add a "
                "handler with collatekit.masking.handles."
            ) from error
        with untracked():
            return map_tensors(output, to_padded)

    def _innermost_module(self, error: Exception) -> str:
        names = {id(module): name for name, module in self._wrapped.named_modules()}
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
        module = next((owner for owner in reversed(owners) if id(owner) in names), self._wrapped)
        return _describe(names[id(module)], module)


def _describe(name: str, module: object) -> str:
    return f'module "{name}" ({type(module).__name__})' if name else type(module).__name__


def _enter(value: Any) -> Any:
    if not isinstance(value, Padded):
        return substitute(value, Padded, _enter) if find(value, Padded) else value
    batch = value if value.side == "right" else Pad(dims=value.dims)(value.unbind())
    data = batch.data.masked_fill(~batch.broadcast_mask, 0)  # the padding may hold NaN
    extents = dict(zip(batch._axes, map(Extent, batch.sizes.T.tolist()), strict=True))
    for dim, extent in extents.items():
        if 0 in extent.values:
            raise UnsupportedOperation(
                f"sample {extent.values.index(0)} is empty.\nFix: leave it out of the batch."
            )
        if data.shape[dim] > max(extent.values):
            data = data.narrow(dim, 0, max(extent.values)).contiguous()
    return track(data, extents)


def to_padded(value: Any) -> Any:
    """A `Ragged` as a `Padded` with zeros in its padding. Call it inside `untracked()`."""
    if not isinstance(value, Ragged):
        return value
    data, dims = filled(value, 0), sorted(extents_of(value))
    data = data.view_as(data) if data is value else data
    if not dims:
        return data
    sizes = torch.tensor([value.extents[dim].values for dim in dims], device="cpu").T.contiguous()
    return Padded(data, sizes, tuple(dim - data.dim() for dim in dims))


class _EscapeGuard(torch_private.DispatchMode):
    """Handlers switch this off, so a `Ragged` that arrives here has bypassed the table."""

    escaped = ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Ragged in map(type, args) or find([x for x in args if type(x) is list], Ragged):
            self.escaped = f"{func} is called from TorchScript or C++, where the sizes are lost"
            raise UnsupportedOperation(self.escaped)
        return func(*args, **(kwargs or {}))


class _RouteExtents(TorchFunctionMode):
    """`interpolate(plain, size=ragged.shape[2:])` looks only at its input for a handler."""

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and find((args, kwargs), Extent):
            return dispatch(func, args, kwargs)
        # Two shortcuts, each of which saves a round through Python where no other mode is waiting.
        if not torch_private.has_function_modes():
            if Ragged in types:
                return Ragged.__torch_function__(func, types, args, kwargs)
            if set(types) <= {torch.Tensor} and func in _CHECKED_BY_TORCH:
                with torch_private.NoTorchDispatch():
                    return func(*args, **kwargs)
        return func(*args, **kwargs)
