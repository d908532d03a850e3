"""Send each torch call on a tracked tensor or size to its rule, or find another exact way."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from . import table, torch_private, totals
from .axes import has_batch, is_padded, is_ragged, is_reordered
from .counts import counts_whole_batch
from .extent import BatchSize, Extent, find, substitute, varies
from .forward_pass import current_pass, in_forward_pass
from .real_rows.deferred import can_defer, write, write_all
from .samples import call_each, join, make_per_sample, sample_count, samples_of
from .symbolic_sizes import is_tracing
from .table import Func, UnsupportedOperation, is_in_place, name_of, named
from .tensor import PerSample, Ragged, axes_of, with_axes
from .torch_private import NoTorchFunction, below_autograd, in_checkpoint_check
from .views import as_view_of, check_fresh, note_write, notes_on, shares_memory

_CREATIONS = set(named("zeros ones empty full rand randn expand repeat"))
_RESHAPES = set(named("squeeze_ unsqueeze_ transpose_ t_ swapaxes_ swapdims_"))  # in place
# These tie something to a tensor's own node in the graph, which deferred rows would bypass.
_USES_THE_AUTOGRAD_GRAPH = set(
    named(
        "grad_fn retain_grad requires_grad_",
        Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
        torch.autograd.backward,
    )
)
_KEPT_TENSOR = (
    "Fix: this tensor was kept from inside masked(model), as by a hook, and still knows its sizes. "
    "x.as_subclass(torch.Tensor) is the plain padded one. For its gradient, call x.retain_grad()."
)
# Rules for kernels that `__torch_function__` never sees. One may return NotImplemented.
KERNEL_RULES: dict[Func, Func] = {}


def dispatch(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a call that the model makes."""
    if func in _USES_THE_AUTOGRAD_GRAPH:
        write_all()
    handler = table.HANDLERS.get(func)
    if handler in table.RUNS_MODEL_CODE:
        return handler(func, *args, **kwargs)  # type: ignore[misc]
    try:
        with NoTorchFunction(), torch_private.without_mode(EscapeGuard):
            if torch_private.in_backward_pass() and (below_autograd() or in_checkpoint_check()):
                return func(*args, **kwargs)  # torch's own tools mean the padded tensor
            result = _on_real_rows(func, args, kwargs)
            if result is None:
                result = apply(func, *args, **kwargs)
            return result
    except UnsupportedOperation as error:
        error.operation = name_of(func)
        error.args = (f"{error.operation} {error}",)
        if not (in_forward_pass() or torch_private.in_backward_pass()):
            error.args = (f"{error}.\n{_KEPT_TENSOR}",)
        raise


def _on_real_rows(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result, if the call can skip the padding. Otherwise None."""
    handler = table.ROW_HANDLERS.get(func)
    if handler is None or "out" in kwargs or table.mismatch(handler, len(args), tuple(kwargs)):
        return None
    if is_tracing() or torch_private.in_function_transform():
        return None
    if torch_private.in_autograd_function() and not torch.is_inference_mode_enabled():
        return None
    if not can_defer():  # a checkpoint's second run gets written tensors, so its first must too
        write_all()
    return handler(func, *args, **kwargs)


def apply(func: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Run a call on padded tensors. A rule that is made of other operations calls this too."""
    handler = table.HANDLERS.get(func)
    if handler in table.READS_NO_VALUES:
        return handler(func, *args, **kwargs)  # type: ignore[misc]
    tracked = find((*args, *kwargs.values()), (Ragged, Extent))
    ragged = [x for x in tracked if _knows_sizes(x)]
    for x in tracked:
        if type(x) is PerSample:
            check_fresh(x.samples[0])
        elif type(x) is Ragged:
            write(x)
            check_fresh(x)
    try:
        if handler is not None and (ragged or "out" in kwargs):
            _check(handler, tracked, ragged, args, kwargs)
        result = table.call(handler, func, args, kwargs)
    except UnsupportedOperation as refusal:
        if _needs_a_rule(tracked, ragged):
            raise
        table.withdraw(refusal)
        if ragged:
            return _without_a_batch(func, args, kwargs, ragged)
        result = _without_padding(func, args, kwargs, tracked)
    if args and type(args[0]) is Ragged and is_in_place(func, kwargs) and func not in _RESHAPES:
        note_write(args[0])
    return result


def _needs_a_rule(tracked: list[Any], ragged: list[Any]) -> bool:
    """Whether the call could read padding or mix samples, so that no other way is exact."""
    if ragged and _has_batch(tracked):
        return True
    if any(hasattr(x, "packed_rows") for x in ragged):  # see ops/packing.py
        return True
    batched = [x for x in tracked if type(x) is Ragged and has_batch(*x.axes)]
    if len({is_reordered(*x.axes) for x in batched}) > 1:  # the rows of different samples meet
        return True
    return any(type(x) is Extent and counts_whole_batch(x) for x in ragged)


def _without_padding(func: Func, args: Any, kwargs: dict[str, Any], pooled: list[Any]) -> Any:
    """After pooling, torch is right as it is. What remains is to follow the batch dim."""
    if not pooled:
        return func(*args, **kwargs)
    first, shape = pooled[0], pooled[0].shape
    result = func(*args, **kwargs)
    if first.shape != shape:  # as after resize_
        with_axes(first, [()] * first.dim())
    if func not in table.HANDLERS and not is_in_place(func, kwargs):
        _keep_batch(result, first)
    return result


def _knows_sizes(value: Ragged | Extent) -> bool:
    return type(value) is not Ragged or is_ragged(*value.axes)


def _check(handler: Func, tracked: list[Any], ragged: list[Any], args: Any, kwargs: Any) -> None:
    if kwargs.get("out") is not None:
        raise UnsupportedOperation("is called with out=")
    if torch_private.in_autograd_function():
        _check_autograd_function(handler)
    tensors = [x for x in ragged if isinstance(x, Ragged)]
    if PerSample in map(type, tensors) and not (
        handler in table.TAKES_SEVERAL_TENSORS and _has_batch(tracked)
    ):
        raise UnsupportedOperation("gets a tensor of its own from each sample")
    is_first = len(tensors) == 1 and tensors[0] is (args[0] if args else kwargs.get("input"))
    if tensors and not is_first and handler not in table.TAKES_SEVERAL_TENSORS:
        raise UnsupportedOperation("takes its weights or positions from a padded tensor")


def _has_batch(tracked: list[Any]) -> bool:
    return any(has_batch(*x.axes) for x in tracked if type(x) is Ragged)


def _keep_batch(result: Any, x: Ragged) -> None:
    """An unknown operation on pooled rows: if it gives as many rows, they are still the samples."""
    if x.axes and has_batch(x.axes[0]):
        for part in find([result], Tensor):
            if type(part) is Tensor and part.shape[:1] == x.shape[:1]:
                with_axes(part, [x.axes[0], *axes_of(part)[1:]])


def _without_a_batch(func: Func, args: Any, kwargs: dict[str, Any], ragged: list[Any]) -> Any:
    """With no batch among the arguments there is nothing to mix, so any call can run per sample."""
    if not any(
        varies(x) or type(x) is PerSample or is_padded(*getattr(x, "axes", ())) for x in ragged
    ):
        args, kwargs = substitute((args, kwargs), Extent, Extent.single)
        return func(*args, **kwargs)
    if kwargs.get("out") is not None or is_batch_norm_in_training(func, kwargs):
        raise UnsupportedOperation("would write once for each sample")
    if not is_in_place(func, kwargs):
        return join(call_each(func, args, kwargs))
    if func in _RESHAPES:
        raise UnsupportedOperation("reshapes each sample's own tensor in place")
    target = args[0]
    if type(target) is Ragged and not notes_on(target).is_table:  # each sample now needs its own
        own = [sample.clone() for sample in samples_of(target, sample_count(ragged))]
        note_write(as_view_of(target, own[0]))
        make_per_sample(target, own, target.axes)
    if type(target) is not PerSample or shares_memory(target.samples[0], target.samples[-1]):
        raise UnsupportedOperation("writes each sample's own values to one tensor")
    call_each(func, args, kwargs)
    return target


def is_batch_norm_in_training(func: Func, kwargs: dict[str, Any]) -> bool:
    return func is torch.nn.functional.batch_norm and kwargs["training"]


def _check_autograd_function(handler: Func) -> None:
    """A hand-written backward doesn't know of the padding, so its forward mustn't need to."""
    if torch.is_inference_mode_enabled():
        return
    if torch_private.has_saved_tensor_hooks():
        raise UnsupportedOperation(
            "runs in an autograd.Function under saved-tensor hooks, which lose the real sizes"
        )
    if handler in table.POSITIONWISE:
        return
    functions = [torch.autograd.Function]
    for function in functions:
        functions += function.__subclasses__()
    by_code = {getattr(function.forward, "__code__", None): function for function in functions}
    frame = inspect.currentframe()
    while frame and frame.f_code not in by_code:
        frame = frame.f_back
    if frame and (function := by_code[frame.f_code]) is not CheckpointFunction:
        raise UnsupportedOperation(f"runs in {function.__name__}, which has its own backward")


def _torch_function(cls: type, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    is_recomputed = torch_private.in_backward_pass() and torch.is_grad_enabled()
    if is_recomputed and not torch_private.has_function_modes():
        RouteSizes().__enter__()  # for a checkpoint. Autograd drops it when this node is done
    return dispatch(func, args, kwargs or {})


class _UnlessSymbolic:
    def __get__(self, size: Extent | None, cls: type) -> Any:
        if size is not None and size.is_symbolic():
            raise AttributeError("__torch_function__")
        return MethodType(_torch_function, cls)


def _as_subclass(x: Ragged, cls: type[Tensor]) -> Tensor:
    """Torch doesn't send this method to `__torch_function__`."""
    if in_forward_pass() and not torch_private.torch_function_is_off() and _knows_sizes(x):
        raise UnsupportedOperation("as_subclass would lose the real sizes")
    return Tensor.as_subclass(x, cls)


Ragged.as_subclass = _as_subclass  # type: ignore[assignment, method-assign]
Ragged.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment, method-assign]
Extent.__torch_function__ = _UnlessSymbolic()  # type: ignore[attr-defined]


class RouteSizes(TorchFunctionMode):
    """Torch doesn't look for a size inside a slice, as in `table[:L]`, or in its Python code.

    This also sees the calls on plain tensors, among which the totals are.
    """

    def __init__(self) -> None:
        super().__init__()
        self.notes = current_pass()

    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if Ragged in types:  # a shortcut, unless another mode is waiting for the call
            is_ours = not torch_private.has_function_modes() or bool(find(args, Extent))
        else:
            kinds = (Ragged, Extent, BatchSize) if func in _CREATIONS else (Ragged, Extent)
            is_ours = bool(find((args, kwargs), kinds))
        call = dispatch if is_ours else _as_it_is
        if totals.is_watched(func, self.notes):
            return totals.watched_call(call, func, args, kwargs, self.notes)
        return call(func, args, kwargs)


def _as_it_is(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


class EscapeGuard(torch_private.DispatchMode):
    """A padded tensor that arrives here, from anywhere but a rule, has bypassed the table."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_private.torch_function_is_off() and any(map(_knows_sizes, find(args, Ragged))):
            raise UnsupportedOperation(
                f"{func} is called from TorchScript or C++, where the sizes are lost"
            )
        with NoTorchFunction():
            if kernel_rule := KERNEL_RULES.get(func):
                result = kernel_rule(func, *args, **(kwargs or {}))
                if result is not NotImplemented:
                    return result
            return func(*args, **(kwargs or {}))


@contextmanager
def untracked() -> Iterator[None]:
    """Inside, a `Ragged` acts as the plain padded tensor that it is."""
    write_all()
    with NoTorchFunction(), torch_private.without_mode(EscapeGuard):
        yield
