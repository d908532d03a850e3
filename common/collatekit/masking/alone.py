"""`alone=`: run chosen modules one sample at a time, unpadded, inside a batched model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.records import leaves, mapped
from .axes import Axis, axis_of, batch_dim, has_batch, is_padded, is_ragged, replaced
from .dispatch import is_batch_norm_in_training, untracked
from .extent import BatchSize, Extent
from .samples import join, own_size, sample_count, samples_of
from .table import REFUSALS, Func, UnsupportedOperation
from .tensor import Ragged
from .torch_private import buffer_table, write_count
from .views import as_view_of, check_fresh, note_write, shares_memory

Call = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def intercepted(modules: dict[str, nn.Module], call: Func) -> Iterator[None]:
    """Inside, each module's forward is `call(name, forward, *args, **kwargs)`."""
    own = {name: vars(module).get("forward") for name, module in modules.items()}
    try:
        for name, module in modules.items():
            vars(module)["forward"] = partial(call, name, module.forward)
        yield
    finally:
        for name, module in reversed(modules.items()):
            vars(module).pop("forward", None)
            vars(module).update({"forward": own[name]} if own[name] else {})


@contextmanager
def on_trial(model: nn.Module) -> Iterator[None]:
    """A forward pass inside leaves no trace in buffers, random numbers or refusals."""
    tables = [(table, dict(table)) for table in map(buffer_table, model.modules())]
    token = REFUSALS.set([])
    try:
        for table, buffers in tables:
            table.update({k: v.clone() for k, v in buffers.items() if v is not None})
        with torch.no_grad(), torch.random.fork_rng([]):
            yield
    finally:
        REFUSALS.reset(token)
        for table, buffers in tables:
            table.update(buffers)


class _NoBatchStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_batch_norm_in_training(func, kwargs):
            raise UnsupportedOperation("BatchNorm in training would see one sample at a time")
        return func(*args, **(kwargs or {}))


def run_alone(module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call) -> Any:
    """`learned` keeps what trial runs have shown about this module, so that they happen once."""
    inputs = leaves(call)
    if not any(isinstance(x, Ragged | Extent) for x in inputs):
        return forward(*call[0], **call[1])
    for x in inputs:
        if hasattr(x, "__dict__") and not (isinstance(x, Tensor | int | str | Enum) or callable(x)):
            raise UnsupportedOperation(f"the samples would share one {type(x).__name__}")
    return Samples(module, forward, learned, call).run()


class Samples:
    def __init__(self, module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call):
        self.module, self.forward, self.learned, self.call = module, forward, learned, call
        tracked = [x for x in leaves(call) if isinstance(x, Ragged | Extent)]
        self.tensors = list({id(x): x for x in tracked if isinstance(x, Ragged)}.values())
        with untracked(), ExitStack() as modes:
            if torch.is_inference_mode_enabled():  # its own tensors don't count the writes to them
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.no_grad())
            self.count, self.own = sample_count(tracked), {}
            for x in self.tensors:
                check_fresh(x)
                self.own[id(x)] = [sample.clone() for sample in samples_of(x, self.count)]
        self.batch = {id(x): batch_dim(x.axes) for x in self.tensors}

    def run(self) -> Any:
        self._split_plain_rows()
        outputs = [self._one(index) for index in range(self.count)]
        with untracked():
            for x in self.tensors:  # each sample got a copy, where alone it has the tensor itself
                if any(map(write_count, self.own[id(x)])):
                    note_write(as_view_of(x, self.own[id(x)][0].clone()))
        columns = list(zip(*map(leaves, outputs), strict=False))
        if {len(leaves(output)) for output in outputs} != {len(columns)}:
            raise UnsupportedOperation("the samples' outputs differ in their structure")
        joined = iter([self._join(place, column) for place, column in enumerate(columns)])
        return mapped(outputs[0], lambda _: next(joined))

    def _one(self, index: int, change: Func = lambda x, own: own) -> Any:
        def own(x: Any) -> Any:
            if type(x) is Extent or type(x) is BatchSize:
                return change(x, x.values[index] if type(x) is Extent else 1)
            return change(x, self.own[id(x)][index]) if id(x) in self.own else x

        args, kwargs = mapped(self.call, own)
        try:
            with _NoBatchStatistics():
                return self.forward(*args, **kwargs)
        except UnsupportedOperation:
            raise
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnsupportedOperation(f"sample {index} fails alone: {error}") from error

    def _try(self, change: Func) -> list[Any] | None:
        """The first sample's outputs, with `change(argument, its own)` for each argument."""
        copies: dict[int, Any] = {}

        def changed(x: Any, own: Any) -> Any:
            own = change(x, own)
            return copies.setdefault(id(x), own.clone()) if isinstance(own, Tensor) else own

        with on_trial(self.module), suppress(RuntimeError, TypeError, AssertionError):
            return leaves(self._one(0, changed))
        return None

    def _dims_that_follow(self, change: Func, place: int, first: Tensor) -> list[int] | None:
        """The dims of an output that change with the input, or None if the module can't take it."""
        key = change.__name__, place, first.dim(), *self.batch.values()
        if key not in self.learned:
            outputs = self._try(change) or []
            other = getattr(outputs[place], "shape", ()) if place < len(outputs) else ()
            dims = [dim for dim, n in enumerate(other) if first.shape[dim : dim + 1] != (n,)]
            self.learned[key] = dims if len(other) == first.dim() else None
        return self.learned[key]

    def _twice(self, x: Any, own: Any) -> Any:
        dim = self.batch.get(id(x))
        return 2 if type(x) is BatchSize else own if dim is None else torch.cat([own, own], dim)

    def _split_plain_rows(self) -> None:
        """A plain tensor as long as the batch may hold labels, or be a table by chance."""
        plain = [x for x in leaves(self.call) if type(x) is Tensor and self.count in x.shape[:2]]
        if not plain or self.count == 1:
            return
        dims = {id(x): x.shape.index(self.count) for x in plain}
        self.own |= {id(x): list(x.split(1, dims[id(x)])) for x in plain}
        key = tuple(i for i, x in enumerate(leaves(self.call)) if id(x) in dims)
        if key not in self.learned:
            split = self._try(lambda x, own: own)
            whole = self._try(lambda x, own: x if id(x) in dims else own)
            if split and whole and any(map(self._disagree, split, whole)):
                shapes = [list(x.shape) for x in plain]
                raise UnsupportedOperation(
                    f"a plain argument of {shapes} could be a table, or have a row for each sample"
                )
            self.learned[key] = bool(split or not whole)
        if self.learned[key]:
            self.batch |= dims
        else:
            self.own = {id(x): self.own[id(x)] for x in self.tensors}

    def _disagree(self, split: Any, whole: Any) -> bool:
        """Not if the whole tensor has simply brought the other samples' rows back."""
        if not isinstance(split, Tensor) or split.shape == whole.shape:
            return isinstance(split, Tensor) and not torch.allclose(split, whole, equal_nan=True)
        return self.count not in whole.shape[:2]

    def _join(self, place: int, results: Sequence[Any]) -> Any:
        first = results[0]
        if not isinstance(first, Tensor):
            return join(results) if isinstance(first, int | float | str | None) else list(results)
        if self.count > 1 and all(result is first for result in results):
            return first
        if first.dim() == 0:
            raise UnsupportedOperation("its output is a scalar, which can't be joined by sample")
        like = self._axes(place, results)
        with untracked():
            joined = join(results, like)
            for x in self.tensors:
                if shares_memory(first, self.own[id(x)][0]) and not write_count(first):
                    as_view_of(x, joined)
        return joined

    def _axes(self, place: int, results: Sequence[Tensor]) -> list[Axis]:
        """Where an output has its batch and ragged dims. If the sizes can't tell, a trial does."""
        first, given = results[0], [axis for x in self.tensors for axis in x.axes]
        like: list[Axis] = [()] * first.dim()
        if is_ragged(*given) and not is_padded(*given):
            tries = (self._dims_that_follow(_resized(n), place, first) for n in (0.5, 2))
            ragged = next((dims for dims in tries if dims is not None), [])
            like = replaced(like, ragged, axis_of(Extent([1])))
        fitting = {
            dim: axis
            for dim in range(first.dim())
            for axis in (*filter(has_batch, given), axis_of(BatchSize(self.count)))
            if all(r.shape[dim : dim + 1] == (own_size(axis, i),) for i, r in enumerate(results))
        }
        dims = list(fitting) if has_batch(*given) else []
        if len(dims) > 1:  # as in a state of [1, 1, H]
            doubled = self._dims_that_follow(self._twice, place, first)
            dims = [dim for dim in dims if doubled is None or dim in doubled]
        return replaced(like, dims[:1], fitting[dims[0]]) if dims else like


def _resized(factor: float) -> Func:
    def resized(x: Any, own: Any) -> Any:
        for dim in (d for d, axis in enumerate(getattr(x, "axes", ())) if is_ragged(axis)):
            own = torch.cat([own, own], dim).narrow(dim, 0, int(own.shape[dim] * factor))
        return int(own * factor) if type(x) is Extent else own

    resized.__name__ += str(factor)
    return resized
