"""One call of the wrapper: whether it runs masked, and what is checked before it does."""

from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import leaves
from ..containers import Packed, Padded
from . import transformers_models
from .advice import explained
from .boundary import on_the_side_of
from .compiling import Compiler
from .dispatch import EscapeGuard, RouteSizes
from .forward_pass import in_forward_pass
from .plain_batches import Masks, PlainBatch
from .plain_outputs import as_plain_tensors, taken_apart
from .plain_sizes import has_padding
from .running import Runner
from .table import Call, Func, UnsupportedOperation
from .tensor import Ragged
from .unmasked_methods import layers_guarded, note_masked_call


@dataclass
class MethodRunner(Runner):
    """With no `method` it calls the model. With `is_plain` it also gives the output's layouts."""

    method: Func | None = None
    is_plain: bool = False

    def forward(self, call: Call) -> Any:
        if self.method is None:
            output = super().forward(call)
        else:
            with EscapeGuard(), RouteSizes():
                if "" in self.alone:
                    output = self.run_module_alone("", self.method, *call[0], **call[1])
                else:
                    output = self.method(*call[0], **call[1])
        return taken_apart(output) if self.is_plain else output


@dataclass
class Caller:
    """A wrapper's settings. `learned` keeps what earlier calls have shown."""

    model: nn.Module
    masks: Masks
    alone: tuple[str, ...]
    compiler: Compiler | None
    learned: dict[Any, Any]

    def forward(self, call: Call) -> Any:
        note_masked_call()
        plain = PlainBatch(self.model.forward, call, self.masks) if self.masks else None
        if plain:
            call = plain.for_the_function()
        if _is_part_of_a_masked_model(call):
            return self.model(*call[0], **call[1])
        if plain and plain.is_named:
            return self._run_plain(None, plain)
        if plain and not _batches_in(call):
            raise plain.names_nothing()
        return self._run_padded(None, call)

    def method(self, name: str, method: MethodType, call: Call, wrapper: nn.Module) -> Any:
        """Unlike `forward`, a method may be called with no batch at all."""
        if name in transformers_models.COUNTING_METHODS or _is_part_of_a_masked_model(call):
            return method(*call[0], **call[1])
        if transformers_models.is_generate(self.model, name):
            note_masked_call()
            return self._generate(method, call)
        plain = PlainBatch(method, call, self.masks) if self.masks else None
        if plain and plain.is_named and plain.has_a_mask:
            note_masked_call()
            return self._run_plain(method, plain)
        if _batches_in(call):
            note_masked_call()
            return self._run_padded(method, call)

        has_tensors = any(isinstance(x, Tensor) for x in leaves(call))
        if plain is None or not has_tensors:
            return method(*call[0], **call[1])
        if method.__self__ is self.model:
            # It may take a batch apart and call self(...), as a training_step does.
            method = MethodType(method.__func__, wrapper)
        if not plain.may_be_padded:
            return method(*call[0], **call[1])
        with layers_guarded(self.model, plain.method_is_not_covered(name)):
            return method(*call[0], **call[1])

    def _generate(self, generate: Func, call: Call) -> Any:
        if not self.masks and not _batches_in(call):
            return generate(*call[0], **call[1])
        call = transformers_models.with_named_prompt(self.model, call)
        plain = PlainBatch(generate, call, self.masks)
        if plain.is_named:
            call = plain.with_padded(self._not_padded)
        if not _batches_in(call):
            if any(isinstance(x, Tensor) and x.dim() and len(x) > 1 for x in leaves(call)):
                raise plain.names_nothing()
            return generate(**call[1])  # for one prompt with no mask, or for none
        _check_call(call)
        return transformers_models.generate_alone(self.model, generate, call[1], plain.is_named)

    def _run_padded(self, method: Func | None, call: Call) -> Any:
        output = self._run(self._runner(method, is_plain=False), call, None)
        return on_the_side_of(_batches_in(call), output)

    def _run_plain(self, method: Func | None, plain: PlainBatch) -> Any:
        _check_not_exporting()
        call = plain.with_padded(self._not_padded)
        batches = _batches_in(call)
        is_compiled = bool(self.compiler and batches)
        if not (any(map(has_padding, batches)) or is_compiled or _batches_in(plain.call)):
            function = self.model if method is None else method
            args, kwargs = plain.for_the_function()
            return function(*args, **kwargs)  # with no padding, it is right as it is

        note_masked_call(*(batch.data for batch in batches if has_padding(batch)))
        transformers_models.check_label_count(self.model, call[1])
        transformers_models.check_answer_positions(call)
        runner = self._runner(method, is_plain=True)
        return as_plain_tensors(self._run(runner, call, plain), runner, call)

    def _run(self, runner: MethodRunner, call: Call, plain: PlainBatch | None) -> Any:
        def run_or_explain(runner: Runner, call: Call) -> Any:
            try:
                return runner.run(call)
            except UnsupportedOperation as error:
                raise explained(error, runner, call, plain) from error

        _check_call(call)
        if self.compiler and runner.method is None:
            return self.compiler(runner, call, run_or_explain)
        return run_or_explain(runner, call)

    def _runner(self, method: Func | None, is_plain: bool) -> MethodRunner:
        learned = self.learned
        if method is not None:
            learned = learned.setdefault(("method", method.__name__), {})
        return MethodRunner(self.model, self.alone, learned, method, is_plain)

    @property
    def _not_padded(self) -> set[Any]:
        return self.learned.setdefault(("masks", "not padded"), set())


def _batches_in(call: Call) -> list[Padded]:
    return [x for x in leaves(call) if type(x) is Padded]


def _is_part_of_a_masked_model(call: Call) -> bool:
    if _batches_in(call):
        return False
    return in_forward_pass() or any(isinstance(x, Ragged) for x in leaves(call))


def _check_not_exporting() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise UnsupportedOperation(
            "a trace or an export of masked(model) would hold this batch's sizes for good.\n"
            "Fix: export the model itself, and run the export on one sample at a time."
        )


def _check_call(call: Call) -> None:
    _check_not_exporting()
    for value in leaves(call):
        held = [] if isinstance(value, Padded | Packed) else leaves(getattr(value, "__dict__", {}))
        if Padded in map(type, held):
            raise UnsupportedOperation(
                f"masked(model) can't reach the Padded inside a {type(value).__name__}.\n"
                "Fix: pass it as an argument of its own, or in a dict, a tuple or a dataclass."
            )
    batches = _batches_in(call)
    if not batches:
        raise UnsupportedOperation(
            "masked(model) got no Padded, so it can't tell the padding from the samples.\n"
            'Fix: name the mask, as in masked(model, masks={"input_ids": "attention_mask"}), or '
            "pass a Padded and not its .data. For a batch with no padding, call the model itself."
        )
    for batch in batches:
        for index, sizes in enumerate(batch.sizes.tolist()):
            if 0 in sizes:
                raise UnsupportedOperation(
                    f"sample {index} is empty.\nFix: leave it out of the batch. If a mask says so, "
                    "check that it is 1 or True on real positions, and not on the padding."
                )
