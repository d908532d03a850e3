"""The module that `masked` returns: `Padded` in, `Ragged` inside, `Padded` out."""

import difflib
import json
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.records import leaves, mapped
from ..batch import map_tensors
from ..containers import Padded
from ..rules import Pad
from .alone import Call, Samples, intercepted, on_trial, run_alone
from .axes import axis_of, batch_dim, is_ragged, size_of
from .dispatch import EscapeGuard, RouteSizes, untracked
from .extent import BatchSize, Extent
from .samples import sample_count, with_batch
from .table import REFUSALS, Func, UnsupportedOperation
from .tensor import Apart, Ragged, axes_of, filled, in_order, tag
from .views import check_fresh

Alone = str | type[nn.Module]


def masked(model: nn.Module, *, alone: Alone | Iterable[Alone] = ()) -> nn.Module:
    """Make a model take `Padded` batches, and give each sample what it gives alone.

    The result shares the model's parameters, under the same names. What it can't make exact
    raises `UnsupportedOperation`. The submodules that `alone` names, by name or by class, run one
    sample at a time; "" is the whole model.

    >>> net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> images = [torch.rand(3, 5, 9), torch.rand(3, 12, 4)]
    >>> together = masked(net)(Pad(dims=(-2, -1))(images))
    >>> torch.allclose(together[0], net(images[0][None])[0], atol=1e-6)
    True
    """
    alone = [alone] if isinstance(alone, str | type) else list(alone)
    if isinstance(model, Masked):
        return masked(model._wrapped, alone=[*model._alone, *alone]) if alone else model
    for name, module in model.named_modules():
        if torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedOperation(
                f"{_describe(name, module)} is compiled or scripted, which hides its operations.\n"
                "Fix: pass the plain Python module to masked()."
            )
    wrapper = Masked(model)
    wrapper._alone = tuple(dict.fromkeys(n for entry in alone for n in _names(model, entry)))
    return wrapper


def _names(model: nn.Module, entry: Alone) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    kind = entry if isinstance(entry, type) else ()
    names = [name for name, module in modules.items() if name == entry or isinstance(module, kind)]
    if not names:
        close = difflib.get_close_matches(str(entry), modules) or list(modules)[:4]
        raise ValueError(
            f"alone={entry!r} matches no module of {type(model).__name__}.\n"
            f"Fix: give a class, or a name from model.named_modules(), such as {close}."
        )
    for name in names:  # a ModuleList is never called, so it stands for its members
        if isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
            names += [f"{name}.{child}" for child, _ in modules[name].named_children()]
    return names


class Masked(torch_private.Alias):
    _alone: tuple[str, ...] = ()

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
        if Padded not in map(type, leaves((args, kwargs))):
            return self._wrapped(*args, **kwargs)
        modules = {name: self._wrapped.get_submodule(name) for name in self._alone}
        call = _enter((args, kwargs))
        try:
            with intercepted(modules, self._run_alone):
                return _leave(_refusing(self._run, call))
        except UnsupportedOperation as error:
            reason = f"Python code {error}" if str(error).startswith("needs") else error
            place, fix = self._innermost_module(error), self._fix(args, kwargs)
            raise UnsupportedOperation(f"in {place}: {reason}.\nFix: {fix}") from error

    def _run(self, call: Call) -> Any:
        with EscapeGuard(), RouteSizes():
            return self._wrapped(*call[0], **call[1])

    def _run_alone(self, name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        module = self._wrapped.get_submodule(name)
        learned = vars(self).setdefault("_learned", {}).setdefault(name, {})
        return run_alone(module, forward, learned, (args, kwargs))

    def _fix(self, args: Any, kwargs: Any) -> str:
        """One more pass, in which a module that is refused runs alone, or else its parent does."""
        needed = list(self._alone)

        def attempt(name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
            leave = (lambda output: output) if name else _leave
            if name not in needed:
                with suppress(UnsupportedOperation):
                    return leave(_refusing(forward, *args, **kwargs))
            output = leave(self._run_alone(name, forward, *args, **kwargs))
            needed[:] = [n for n in needed if name and not f"{n}.".startswith(f"{name}.")] + [name]
            return output

        try:
            with on_trial(self._wrapped), intercepted(dict(self._wrapped.named_modules()), attempt):
                self._run(_enter((args, kwargs)))
        except Exception as error:  # whatever it is, the first refusal is what matters
            return (
                "rewrite that step, or add a handler with collatekit.masking.handles. "
                f"alone= doesn't help, since {error}."
            )
        names = json.dumps(needed[0] if len(needed) == 1 else needed, ensure_ascii=False)
        return f"masked(model, alone={names}) runs that part one sample at a time."

    def _innermost_module(self, error: Exception) -> str:
        names = {id(module): name for name, module in self._wrapped.named_modules()}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(frames[-1])]
        owners = [owner.module if isinstance(owner, Samples) else owner for owner in owners]
        module = next((owner for owner in owners if id(owner) in names), self._wrapped)
        return _describe(names[id(module)], module)


def _describe(name: str, module: object) -> str:
    return f'module "{name}" ({type(module).__name__})' if name else type(module).__name__


def _refusing(function: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Call it, and raise a refusal that it caught, or that it wrapped in an error of its own."""
    refusals: list[UnsupportedOperation] = []
    token = REFUSALS.set(refusals)
    try:
        output = function(*args, **kwargs)
    except Exception as error:
        if isinstance(error, TypeError) and "Extent" in str(error):
            raise UnsupportedOperation(
                f"a size read from a padded dim is used as one number ({error})"
            ).with_traceback(error.__traceback__) from error
        if isinstance(error, UnsupportedOperation) or not refusals:
            raise
    finally:
        REFUSALS.reset(token)
    if refusals:
        raise refusals[0]
    return output


def _enter(call: Call) -> Call:
    def enter(value: Any) -> Any:
        if Padded not in map(type, leaves(value)):
            return value  # itself, since the model may write to it
        return mapped(value, lambda x: _tracked(x) if type(x) is Padded else x)

    with untracked():
        return tuple(map(enter, call[0])), {name: enter(value) for name, value in call[1].items()}


def _tracked(value: Padded) -> Tensor:
    batch = value if value.side == "right" else Pad(dims=value.dims)(value.unbind())
    data = batch.data.masked_fill(~batch.broadcast_mask, 0)  # the padding may hold NaN
    axes = [axis_of(BatchSize(len(data))), *axes_of(data)[1:]]
    for dim, sizes in zip(batch._axes, batch.sizes.T.tolist(), strict=True):
        if 0 in sizes:
            raise UnsupportedOperation(
                f"sample {sizes.index(0)} is empty.\nFix: leave it out of the batch."
            )
        if data.shape[dim] > max(sizes):
            data = data.narrow(dim, 0, max(sizes)).contiguous()
        axes[dim] = axis_of(Extent(sizes))
    return tag(data, axes)


def _leave(output: Any) -> Any:
    with untracked():
        return map_tensors(output, to_padded)


def to_padded(x: Any) -> Any:
    """A `Ragged` as a batch-first `Padded` with zeros in its padding. Call it in `untracked()`."""
    if not isinstance(x, Ragged):
        return x
    check_fresh(x)
    if (dim := batch_dim(x.axes)) is None and (isinstance(x, Apart) or is_ragged(*x.axes)):
        count = sample_count([x])
        rows = [d for d, n in enumerate(x.shape) if n in (1, count) and not x.axes[d]]
        if not rows:
            raise UnsupportedOperation("an output varies by sample, but has no batch dim")
        x = with_batch(x, dim := rows[0], axis_of(BatchSize(count)))
    if dim is None or not is_ragged(*x.axes):
        return x.view_as(x)
    if len(x.axes[dim]) > 1:
        raise UnsupportedOperation("a ragged output has the batch merged with another dim")
    x = in_order(x, set(range(x.dim())) - {dim})
    data, axes = filled(x, 0).movedim(dim, 0), [axis for d, axis in enumerate(x.axes) if d != dim]
    dims = tuple(d - len(axes) for d, axis in enumerate(axes) if axis)
    sizes = torch.tensor([size_of(axes[d]).values for d in dims], device="cpu").T.contiguous()
    return Padded(data, sizes, dims)
