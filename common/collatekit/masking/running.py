"""One uncompiled forward pass, and the trials that settle what a single pass can't."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from . import totals
from .alone.running import KEEPS_STATE, mutable_objects, run_alone
from .attributes import AttributeSnapshot
from .boundary import enter, leave, new_pass
from .dispatch import EscapeGuard, RouteSizes, untracked
from .forward_pass import ForwardPass, forward_pass
from .intercepting import intercepted
from .real_rows.deferred import deferring, write_all
from .table import Call, Func, UnsupportedOperation, refusing
from .torch_private import write_count
from .trials import copied_arguments, same_outputs, trial_run


@dataclass
class Runner:
    """`alone` has the names of the modules that run alone. `learned` keeps the trials' results."""

    model: nn.Module
    alone: Sequence[str]
    learned: dict[Any, Any] = field(default_factory=dict)

    def run(self, call: Call) -> Any:
        """`Padded` in, and `Padded` out."""
        key = "the order doesn't matter", self.model.training
        before = None if key in self.learned else self._kept_by_alone_modules()
        try:
            output, notes = self._one_pass(call)
        except TypeError as error:
            self._refuse_if_it_works_alone(call, error)
            raise
        if notes.numbers_after_total:
            self._check_totals_in_python(call, notes)
        if before is not None and before[0] != self._kept_by_alone_modules()[0]:
            self._check_order(call, key)
        return output

    def run_tracked(self, call: Call) -> Any:
        """`Ragged` in, and `Ragged` out."""
        modules = {name: self.model.get_submodule(name) for name in self.alone}
        with intercepted(modules, self.run_module_alone):
            return self.forward(call)

    def forward(self, call: Call) -> Any:
        with EscapeGuard(), RouteSizes():
            return self.model(*call[0], **call[1])

    def run_module_alone(self, name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        write_all()  # splitting a call by sample reads the padded tensors
        module, learned = self.model.get_submodule(name), self.learned.setdefault(name, {})
        return run_alone(module, forward, learned, (args, kwargs), is_root=module is self.model)

    def _one_pass(self, call: Call, **settings: Any) -> tuple[Any, ForwardPass]:
        tracked = enter(call)
        with forward_pass(new_pass(tracked, **settings)) as notes:
            with deferring():
                output = refusing(self.run_tracked, tracked)
            return leave(output), notes

    def _trial(self, call: Call, **settings: Any) -> tuple[Any, ForwardPass] | None:
        if mutable_objects(enter(call)):
            return None  # it might write to one
        with trial_run(self.model, call), suppress(Exception):  # the model may fail in a trial
            return self._one_pass(copied_arguments(call), **settings)
        return None

    def _refuse_if_it_works_alone(self, call: Call, error: TypeError) -> None:
        """Python and torch reject an `Extent` with a TypeError. So they do the model's own bugs."""
        if "" not in self.alone and replace(self, alone=[""], learned={})._trial(call) is not None:
            refusal = UnsupportedOperation(
                f"a size read from a padded dim is used as one number ({error})"
            )
            raise refusal.with_traceback(error.__traceback__) from error

    def _check_totals_in_python(self, call: Call, notes: ForwardPass) -> None:
        """A total has become a Python number, which can't be followed. So it is nudged instead.

        If the numbers that the samples then meet keep changing with it, it has flowed back into
        them. One change may just be the other branch of an `if`.
        """
        if (key := ("numbers are constant", len(notes.numbers_after_total))) in self.learned:
            return
        trials = (
            self._trial(call, perturbation=perturbation) for perturbation in (0, 1e-6, 1e-3, 1, 2)
        )
        if len({repr(trial[1].numbers_after_total) for trial in trials if trial}) > 2:
            raise UnsupportedOperation(f"a number from .item() or float() {totals.FLOWS_BACK}")
        self.learned[key] = True

    def _check_order(self, call: Call, key: Any) -> None:
        """A module that ran alone has kept something, as its last sample left it.

        That does no harm if the result is the same with the samples taken in reverse.
        """
        forwards, backwards = (self._trial(call, trial_order=step) for step in (1, -1))
        if forwards and not (backwards and same_outputs(forwards[0], backwards[0])):
            raise UnsupportedOperation(KEEPS_STATE)
        if forwards and forwards[1].batch_size > 1:
            self.learned[key] = True

    def _kept_by_alone_modules(self) -> tuple[list[Any], list[AttributeSnapshot]]:
        """A summary to compare, and the values themselves, so that no id is used again."""
        with untracked():
            kept = [AttributeSnapshot(self.model.get_submodule(name)) for name in self.alone]
            writes = [(id(x), write_count(x)) for each in kept for x in each.tensors]
        return [*(each.settings for each in kept), writes], kept
