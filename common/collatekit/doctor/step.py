"""Give a script a chosen batch, and record what it does with it up to its first backward()."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NoReturn

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ..leaks import Recorder, Trace
from ..leaks.precision import wake
from .choosing import Choice, Pair
from .seeding import reseed

SHORT, LONG = 0, 1
# Each pass over a loader ends after so many batches, so that a validation before training is quick.
MOST_BATCHES = 8
_MOST_REPEATED_DRAWS = 20_000  # a loop may draw until it gets another number
_PYTHON_DRAWS = "random uniform randint randrange choice choices sample shuffle gauss"
_NUMPY_DRAWS = "random rand randn uniform normal randint choice permutation shuffle beta binomial"


@dataclass
class Plan:
    """Which batch a run of the script gets."""

    samples: list[int]  # SHORT or LONG, for each place in the batch
    earlier: list[Trace] = field(default_factory=list)
    # Which pass over a loader gets it, once that is known. The others get what they got before.
    training_pass: int | None = None
    collate: Any = None  # in place of the loader's own


@dataclass
class Step:
    """What came of a plan."""

    trace: Trace
    training_pass: int
    choices: tuple[Choice, Choice]
    references: list[Trace]  # for the mixed batch: the plan's earlier runs, compared with it
    sizes_vary: bool  # before the samples are collated
    has_random_collate: bool
    has_loss: bool
    is_compiled: bool


class Watcher:
    """Patches this process for good. `finish` gets a `Step`, or the reason why there is none."""

    def __init__(self, plan: Plan, finish: Callable[[Step | str], NoReturn]) -> None:
        self.plan, self._finish = plan, finish
        self.batch_size = 0  # of the last loader, for a script that insists on it
        self._is_mixed = len(set(plan.samples)) > 1
        self._recorder = Recorder(plan.earlier, self._is_mixed)
        self._recorder.switch(False)
        self._pairs: dict[tuple[int, int], Pair] = {}
        self.passes = 0  # over any loader
        self._current: tuple[int, Pair] | None = None  # the pass that gave the last batch
        self._prediction: Any = None  # what the model returned, while there is no optimizer
        self._has_optimizer = self._is_compiled = self._is_collating = False
        self._unbatched = False
        self._draws = 0
        self._woken: set[nn.Module] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watch_training()
        self._run_uncompiled()
        self._repeat_draws()
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._before_module))
            stack.enter_context(self._recorder.recording())
            stack.enter_context(register_module_forward_hook(self._after_module))
            yield
            self._end_prediction()

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any] | None:
        """What a pass over `loader` gives, or None if it is the loader's own batches."""
        if loader.batch_sampler is None:  # so the dataset gives whole batches
            self._unbatched = True
            return None
        self.passes += 1
        return self._chosen_batches(loader, self.passes)

    def _chosen_batches(self, loader: DataLoader[Any], number: int) -> Iterator[Any]:
        is_training_pass = self.plan.training_pass in (None, number)
        samples = self.plan.samples if is_training_pass else [LONG] * len(self.plan.samples)
        self.batch_size = loader.batch_size or 0
        try:
            count = min(len(loader), MOST_BATCHES)
        except TypeError:
            count = MOST_BATCHES
        for _ in range(count):
            self._end_prediction()
            with self._collating():
                key = id(loader.dataset), id(loader.collate_fn)
                if key not in self._pairs:
                    self._pairs[key] = Pair(loader, self.plan.collate or loader.collate_fn)
                batch = self._pairs[key].batch(samples)
            self._current = number, self._pairs[key]
            self._recorder.restart()
            reseed()
            yield batch
        self._end_prediction()

    @contextmanager
    def _collating(self) -> Iterator[None]:
        """In the script's own precision, and unrecorded. Afterwards the step is on."""
        self._recorder.switch(False)
        torch.set_default_dtype(torch.float32)
        self._is_collating, self._draws = True, 0
        yield
        self._is_collating = False
        torch.set_default_dtype(torch.float64)
        self._recorder.switch(True)

    def _step_to(self, outputs: Any, has_loss: bool) -> Step:
        assert self._current is not None
        number, pair = self._current
        torch.autograd.backward = self._backward
        trace = self._recorder.finish(outputs, len(self.plan.samples))
        with self._collating():
            has_random_collate = pair.has_random_collate()
        return Step(
            trace=trace,
            training_pass=number,
            choices=pair.choices,
            references=self.plan.earlier if self._is_mixed else [],
            sizes_vary=pair.sizes_vary,
            has_random_collate=has_random_collate,
            has_loss=has_loss,
            is_compiled=self._is_compiled,
        )

    def _at_backward(self, tensors: Any, *_: Any, **__: Any) -> NoReturn:
        if self._current is None:
            self._finish(self._why_no_batch())
        self._finish(self._step_to(tensors, has_loss=True))

    def _why_no_batch(self) -> str:
        if self._unbatched:
            return "its loader has batch_size=None, so the doctor can't choose the samples."
        return "it calls backward() before it takes a batch from a DataLoader."

    def _watch_training(self) -> None:
        self._backward, torch.autograd.backward = torch.autograd.backward, self._at_backward
        create = torch.optim.Optimizer.__init__

        @wraps(create)
        def noting(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self._has_optimizer, self._prediction = True, None
            create(optimizer, *args, **kwargs)

        torch.optim.Optimizer.__init__ = noting  # type: ignore[method-assign]

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not (args[1:] or kwargs.get("closure")):  # which would call backward() itself
                self._finish("it calls optimizer.step() with no backward() before it.")

        register_optimizer_step_pre_hook(before_step)

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if self._recorder.is_on and module not in self._woken:
            self._woken.update(module.modules())
            with self._recorder.paused():
                wake(module.parameters())

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        """A script with no optimizer only predicts, so its step ends when its model returns."""
        if self._has_optimizer or not self._recorder.is_on or self._recorder.is_inside_a_module:
            return
        if next(module.parameters(), None) is not None:
            self._prediction = output
            # In training mode it may be a try-out of the model, before the optimizer is made.
            if not (module.training and torch.is_grad_enabled()):
                self._end_prediction()

    def _end_prediction(self) -> None:
        if self._prediction is not None:
            self._finish(self._step_to(self._prediction, has_loss=False))

    def _run_uncompiled(self) -> None:
        def compile(model: Any = None, **_: Any) -> Any:
            self._is_compiled |= isinstance(getattr(model, "__self__", model), nn.Module)
            return compile if model is None else model

        def checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
            options = "use_reentrant", "preserve_rng_state", "context_fn", "determinism_check"
            options += "debug", "early_stop"  # type: ignore[assignment]
            return function(*args, **{k: v for k, v in kwargs.items() if k not in options})

        torch.compile = compile  # type: ignore[assignment]
        torch.utils.checkpoint.checkpoint = checkpoint  # which would recompute unwatched
        # Apple's GPUs have no float64.
        torch.backends.mps.is_available = wraps(torch.backends.mps.is_available)(lambda: False)

    def _repeat_draws(self) -> None:
        """In a step, each draw from Python or NumPy is the first, so all samples get the same."""
        states = random.getstate(), np.random.get_state()

        def repeated(draw: Callable[..., Any]) -> Callable[..., Any]:
            def first_draw(*args: Any, **kwargs: Any) -> Any:
                is_in_step = self._recorder.is_on or self._is_collating
                if is_in_step and self._draws < _MOST_REPEATED_DRAWS:
                    self._draws += 1
                    random.setstate(states[0])
                    np.random.set_state(states[1])
                return draw(*args, **kwargs)

            return first_draw

        for module, names in ((random, _PYTHON_DRAWS), (np.random, _NUMPY_DRAWS)):
            for name in names.split():
                setattr(module, name, repeated(getattr(module, name)))
