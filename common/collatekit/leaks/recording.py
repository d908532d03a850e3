"""Record each torch call of a run, with its place, its inputs and some of its values."""

import hashlib
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._core.nested import data_of
from .._core.torch_private import base_of, is_masked
from . import batch_norm
from .calls import Call, ModelCall, Reshape, Trace, as_masked
from .facts import as_array, facts_of, is_loss, uneven_dims
from .matching import SAMPLE_SIZE, Search, as_reals, sampled_positions
from .model_calls import name_in_script, named_arguments, running_methods
from .places import Place, locate
from .precision import Float64, is_ragged, tensors_among
from .randomness import NoChance

# These make no new values, so their result counts as their input.
_VIEWS = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone"}
_VIEWS |= {"transpose", "permute", "t", "get", "detach", "to", "type_as", "float", "dropout"}
# A sample may be in any of their results, as in `for sample in batch`.
_SPLITS = {"unbind", "split", "split_with_sizes", "tensor_split", "chunk"}
_LARGEST_OUTPUT = 2**22  # values of a model's output that are kept, to give the size of a leak


class Recorder(TorchFunctionMode):
    """Inside `recording()`, torch computes in float64 and without chance, and is recorded.

    Args:
        earlier: The references that were recorded before this run.
        is_mixed: Whether this is the mixed batch. Each call of `earlier` then gets its `gap`.
        caller: A module of the tool's own, which calls the models and is none itself.
    """

    def __init__(
        self, earlier: Sequence[Trace] = (), is_mixed: bool = False, caller: nn.Module | None = None
    ) -> None:
        super().__init__()
        self._caller = caller
        self._earlier, self._is_mixed = list(earlier), is_mixed
        self._float64, self._no_chance = Float64(), NoChance()
        self._running: list[nn.Module] = []  # outermost first
        self._names: dict[nn.Module, str] = {}
        self._thread = threading.get_ident()
        self.is_on = True
        self.restart()

    def restart(self) -> None:
        """Forget what has been recorded."""
        self.trace = Trace()
        if self._earlier:
            self.trace.statistics = dict(self._earlier[0].statistics)
        self._makers = WeakTensorKeyDictionary()  # the call that made each tensor
        self._weights: set[nn.Parameter] = set()
        self._search = Search(self._earlier)
        self._models: dict[nn.Module, int] = {}  # numbered in the order of their first calls
        self._model = self._first_inside = 0  # the running one, and the index of its first call

    def switch(self, is_on: bool) -> None:
        self.is_on = self._float64.is_on = self._no_chance.is_on = is_on

    @contextmanager
    def recording(self, widens: bool = True) -> Iterator[None]:
        """Without `widens`, tensors keep their dtype, and `find_leaks` needs more tolerance."""
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._enter_module))
            hook = self._leave_module
            stack.enter_context(
                register_module_forward_hook(hook, with_kwargs=True, always_call=True)
            )
            stack.callback(self._float64.restore)
            if widens:
                stack.enter_context(self._float64)
            stack.enter_context(self._no_chance)
            stack.enter_context(self)
            yield

    def finish(self, outputs: Any, samples: int, share: float = 1.0) -> Trace:
        """The trace of what led to `outputs`, which are losses or what a model returned.

        A backward pass shows which values they use. It adds to the parameters' gradients.
        """
        trace, tensors = self.trace, data_of(outputs)
        trace.samples, trace.share = samples, share
        trace.has_float32 = self._float64.has_fallen_back
        with self.paused():
            for x in tensors:
                if call := self._makers.get(x):
                    trace.outputs.append(call)
                    self._note_model_output(call, x)
            self._run_backward([x for x in tensors if x.requires_grad])
        return trace

    @property
    def is_inside_a_module(self) -> bool:
        return bool(self._running)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if not self.is_on or name == "set":
            return func(*args, **kwargs)
        trains_batch_norm = func is F.batch_norm and kwargs.get("training")
        if any(map(is_masked, self._running)):  # it is taken whole, by `_leave_module`
            if trains_batch_norm:
                statistics = self.trace.statistics.get(self._norm_name(args[0]))
                return batch_norm.with_statistics(args[0], statistics, kwargs)
            return func(*args, **kwargs)

        inputs = tensors_among([args, *kwargs.values()])
        if any(map(is_ragged, inputs)):
            _require_no_masked_method()
        if trains_batch_norm:
            return self._batch_norm(args[0], kwargs)
        result = func(*args, **kwargs)
        results = tensors_among(args[0] if name == "setitem" else result)
        if not results:
            return result
        is_view = name in _VIEWS and inputs and _holds_the_same(results[0], inputs[0])
        if is_view and (maker := self._makers.get(inputs[0]) or self._first_sight(inputs[0])):
            self._makers[results[0]] = maker
            if name in ("view", "reshape"):
                maker.reshape = Reshape(
                    self._site(name, 0)[1], _shape_of(inputs[0]), _shape_of(results[0])
                )
            return result

        calls = self._record(name, inputs, results, facts_of(name, args, kwargs, result))
        if inputs and results[0] is inputs[0]:
            self._record_write_through(name, results[0])
        if calls[0].size == 1 or is_loss(name):
            self._count_gradients(calls[0], inputs)
        if name in batch_norm.REDUCTIONS and self._is_in_own_batch_norm():
            is_length = not calls[0].is_learned and result.shape[:1] == inputs[0].shape[:1]
            return result if is_length else self._shared_statistic(calls[0], result)
        return result

    def _record(
        self, name: str, inputs: list[Tensor], results: list[Tensor], facts: dict[str, Any]
    ) -> list[Call]:
        sources = [self._makers.get(x) or self._first_sight(x) for x in inputs]
        makers = [source for source in sources if source]
        weights = [x for x in inputs if isinstance(x, nn.Parameter)]
        is_learned = bool(weights) or any(maker.is_learned for maker in makers)
        calls = []
        for position, x in enumerate(results):
            site, place = self._site(name, 0 if name in _SPLITS else position)
            call = Call(name, site, 0, place, makers, _shape_of(x), is_learned)
            call.facts = facts | {"result": position}
            self._keep(call, x)
            calls.append(call)
        if weights and calls[0].site not in self.trace.weights:
            self.trace.weights[calls[0].site] = float(weights[0].detach().abs().sum())
        self._weights.update(weights)
        return calls

    def _record_write_through(self, name: str, view: Tensor) -> None:
        """A write to a view, as in out[i][:length] = x, also changes the tensor behind it."""
        base = base_of(view)
        if base is not None and base in self._makers:
            self._record(f"{name} through a view", [base, view], [base], {})

    def _first_sight(self, x: Tensor) -> Call | None:
        """A call that stands for a tensor from elsewhere, such as the batch."""
        if isinstance(x, nn.Parameter):
            return None
        site, place = self._site("input", (x.dim(), x.dtype))
        call = Call("input", site, 0, place, [], _shape_of(x), is_learned=False)
        call.facts["uneven_dims"] = uneven_dims(x)
        self._keep(call, x)
        return call

    def _module_name(self) -> str:
        return next((self._names[m] for m in reversed(self._running) if m in self._names), "")

    def _site(self, name: str, detail: Any) -> tuple[str, Place]:
        module = self._module_name()
        # A library may wrap a function in a module, which is no part of the model.
        candidates = [m for m in self._running if m in self._names] or self._running
        module_class = candidates[-1].__class__.__name__ if candidates else ""
        stack, place = locate(module, module_class)
        site = hashlib.sha256(repr((name, detail, module, stack)).encode()).hexdigest()[:16]
        return site, place

    def _keep(self, call: Call, x: Tensor) -> None:
        self.trace.add(call)
        self._makers[x] = call
        values = as_array(x)
        if values is None:
            return
        if values.size <= SAMPLE_SIZE:
            call.value = values.copy()
        # Ids, offsets and masks may rightly differ from a sample's own, so only floats count.
        if values.dtype.kind not in "fc":
            return
        call.has_nan = bool(np.isnan(values).any())
        if self._is_mixed:
            self._search.look_in(call.site, values)
        if x.requires_grad and not x.is_leaf:
            x.register_hook(partial(_note_gradient, call))
        if not self._is_mixed:
            _keep_sample(call, x, values)

    def _count_gradients(self, call: Call, inputs: list[Tensor]) -> None:
        """How many positions of a reduction's input count, for when its values can't be judged."""
        if not inputs or not inputs[0].requires_grad or inputs[0].is_leaf:
            return
        adds_up = inputs[0].detach() != 0 if call.name == "sum" else True

        def count(gradient: Tensor | None) -> None:
            if gradient is not None:
                call.facts["counted"] = int(((gradient.abs() > 0) & adds_up).sum())

        inputs[0].register_hook(count)

    def _batch_norm(self, x: Tensor, options: dict[str, Any]) -> Tensor:
        name = self._norm_name(x)
        if name not in self.trace.statistics:
            self.trace.statistics[name] = batch_norm.statistics_of(x)
        result = batch_norm.with_statistics(x, self.trace.statistics[name], options)
        rows = batch_norm.rows_of(x)
        moments = as_array(torch.stack([rows.mean(1), rows.square().mean(1)]))
        inputs = tensors_among([x, *options.values()])
        self._record("batch_norm", inputs, [result], {"moments": moments})
        return result

    def _norm_name(self, x: Tensor) -> str:
        """Unlike a site, it stays the same when the model is wrapped in `masked`."""
        return f"model {self._model}, {self._module_name()}, {int(x.shape[1])} channels"

    def _is_in_own_batch_norm(self) -> bool:
        return any(module.training and batch_norm.is_batch_norm(module) for module in self._running)

    def _shared_statistic(self, call: Call, own: Tensor) -> Tensor:
        """What a hand-written BatchNorm's reduction gave in the first run."""
        shared = self.trace.statistics.setdefault(call.site, own.detach().clone())
        if shared.shape != own.shape:  # it runs along the channels, or within each sample
            return own
        call.facts["is_statistic"], call.sample = True, np.empty(0)
        self._makers[shared := shared.clone()] = call
        return shared

    def _enter_module(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if self.is_on and not self._running:
            self._names = {part: name for name, part in module.named_modules()}
        self._running.append(module)
        if self.is_on and self._is_in_a_model_itself():
            self._model = self._models.setdefault(module, len(self._models))
            self._first_inside = len(self.trace.calls)

    def _is_in_a_model_itself(self) -> bool:
        *outer, innermost = self._running
        return innermost is not self._caller and all(module is self._caller for module in outer)

    def _leave_module(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if threading.get_ident() != self._thread or not self._running:
            return
        kwargs, output = rest if len(rest) == 2 else ({}, None)  # as when the module raises
        if self.is_on and not any(map(is_masked, self._running[:-1])):
            with self.paused():
                self._note_outputs(module, data_of([args, kwargs]), data_of(output))
                if output is not None and self._is_in_a_model_itself():
                    self._note_model_call(module, args, kwargs, data_of(output))
        self._running.pop()

    def _note_model_call(
        self, model: nn.Module, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> None:
        call = ModelCall(
            site=self._site("model", 0)[0],
            model=self._model,
            kind=model.__class__.__name__,
            has_weights=next(model.parameters(), None) is not None,
            is_masked=is_masked(model),
            inside=range(self._first_inside, len(self.trace.calls)),
            path=self._module_name(),
            inputs=[self._makers[x] for x in data_of([args, kwargs]) if x in self._makers],
        )
        for position, x in enumerate(outputs):
            if (maker := self._makers.get(x)) and maker.index in call.inside:
                call.outputs[self._site("forward", position)[0]] = maker
        if self.trace.model_call_at(call.site) is None:
            call.arguments = named_arguments(model, args, kwargs)
            call.variable = name_in_script(model)
            call.methods = running_methods(model)
        self.trace.model_calls.append(call)

    def _note_outputs(self, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if is_masked(module) and outputs:
            as_masked(self._record("forward", [*inputs, *module.parameters()], outputs, {}))
        # What torch's own calls didn't make comes from TorchScript, NumPy or an extension.
        unknown = [x for x in outputs if x not in self._makers and not isinstance(x, nn.Parameter)]
        if unknown:
            is_compiled = isinstance(module, torch.jit.ScriptModule)
            inputs = [*inputs, *module.parameters()]
            self._record("forward", inputs, unknown, {"is_compiled": is_compiled})
        has_weights = next(module.parameters(), None) is not None
        for x in outputs if has_weights else ():
            if call := self._makers.get(x):
                self._note_model_output(call, x, is_outermost=len(self._running) == 1)

    def _note_model_output(self, call: Call, x: Tensor, is_outermost: bool = True) -> None:
        if call.size <= 1:
            return
        if is_outermost:
            self.trace.returned.append(call)
        values = as_array(x) if is_outermost and call.size <= _LARGEST_OUTPUT else None
        self.trace.model_outputs[call] = None if values is None else values.copy()

    def _run_backward(self, outputs: list[Tensor]) -> None:
        generator = np.random.default_rng(0)
        directions = [torch.as_tensor(1 + generator.random(x.shape)).to(x) for x in outputs]
        try:
            torch.autograd.backward(outputs, directions)
        except RuntimeError:  # then every value counts as used
            return
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        self.trace.has_nan_gradient = any(
            math.isnan(gradient.abs().sum()) for gradient in gradients
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on


def _require_no_masked_method() -> None:
    """No hook shows where a method starts and ends, and recording its calls would be refused."""
    from ..masking.forward_pass import in_forward_pass

    if in_forward_pass():
        raise NotImplementedError(
            "a method that runs masked can't be examined, though it may be right. For this check, "
            "call the masked model itself, or wrap a submodule that the method calls."
        )


def _note_gradient(call: Call, gradient: Tensor | None) -> None:
    sizes = None if gradient is None else as_array(gradient.abs())
    if sizes is not None and sizes.size:
        call.gradient = float(sizes.max())


def _keep_sample(call: Call, x: Tensor, values: np.ndarray) -> None:
    """The values to look for in the batch. A backward pass drops those that the output ignores."""
    positions = sampled_positions(values.shape) if values.size > SAMPLE_SIZE else slice(None)
    drawn = as_reals(values.flat[positions]).astype(np.float64)
    call.sample = drawn[np.isfinite(drawn)]

    def keep_used(gradient: Tensor | None) -> None:
        gradients = None if gradient is None else as_array(gradient)
        if gradients is not None and gradients.size == call.size and call.gradient:
            call.sample = drawn[np.isfinite(drawn) & (gradients.flat[positions] != 0)]

    if x.requires_grad and not x.is_leaf and not x.is_complex():
        x.register_hook(keep_used)


def _shape_of(x: Tensor) -> tuple[int, ...]:
    return (x.numel(),) if x.is_nested else tuple(x.shape)


def _holds_the_same(view: Tensor, x: Tensor) -> bool:
    return view.numel() == x.numel() and view.is_floating_point() == x.is_floating_point()
