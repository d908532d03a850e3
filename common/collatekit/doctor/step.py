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

from .._core.nested import data_of
from ..cure import Remedy
from ..leaks import Recorder, Trace
from ..leaks.precision import wake
from .ahead import training_ahead
from .choosing import Choice, Pair, collates, draw_samples
from .curing import StandIns
from .optimizers import Optimizers
from .predicting import Predictions
from .seeding import reseed
from .widths import Field

SHORT, LONG = 0, 1
# Each pass over a loader ends after so many batches, so that a validation before training is quick.
MOST_BATCHES = 8
_MOST_MODEL_CALLS = 16  # of one model in a script that only predicts, as to generate a text
_MOST_REPEATED_DRAWS = 20_000  # a loop may draw until it gets another number
_PYTHON_DRAWS = "random uniform randint randrange choice choices sample shuffle gauss"
_NUMPY_DRAWS = "random rand randn uniform normal randint choice permutation shuffle beta binomial"
_CHECKPOINT_OPTIONS = [
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
]

# From a loader, its number and a function that starts its own batches, to what the script gets.
Batches = Callable[[DataLoader[Any], int, Callable[[], Iterator[Any]]], Iterator[Any]]


@dataclass
class Plan:
    """Which batch a run of the script gets."""

    samples: list[int]  # SHORT or LONG, for each place in the batch
    earlier: list[Trace] = field(default_factory=list)
    # Which passes over a loader get it, once that is known. The others get what they got before.
    training_passes: list[int] | None = None
    first_loader: int = 1  # the script's predictions for earlier ones are passed over
    awaits_backward: bool = False  # all of its predictions are passed over
    collate: Any = None  # in place of that loader's own, and of any other that fails
    remedies: list[Remedy] = field(default_factory=list)  # the models to wrap in `masked`

    @property
    def is_mixed(self) -> bool:
        return len(set(self.samples)) > 1


@dataclass
class Step:
    """What came of a plan."""

    plan: Plan
    trace: Trace
    training_passes: list[int]
    loaders: list[int]  # of those passes
    choices: tuple[Choice, Choice]
    sizes_vary: bool  # before the samples are collated
    has_random_collate: bool
    has_loss: bool
    is_compiled: bool
    training_ahead: str  # the line that may train, after a step without a loss
    other_optimizers: list[str]  # the lines that made those which this loss doesn't train
    fields: list[list[torch.Tensor]]  # of further samples, to tell a pad value from real ones
    widths: list[Field]


@dataclass(eq=False)
class _Pass:
    """One pass over a loader. A step may take batches from several, as with zip()."""

    number: int
    loader: int
    pair: Pair | None = None
    is_open: bool = True


class Watcher:
    """Patches this process for good. `finish` gets a `Step`, or the reason why there is none."""

    def __init__(self, plan: Plan, finish: Callable[[Step | str], NoReturn]) -> None:
        self.plan, self._finish = plan, finish
        self.batch_size = 0  # of the last loader, for a script that insists on it
        self._recorder = Recorder(plan.earlier, plan.is_mixed)
        self._recorder.switch(False)
        self._pairs: dict[int, Pair] = {}  # by the loader's number
        self.passes = 0  # over any loader
        self._feeding: list[_Pass] = []  # those that gave the last batches, the latest last
        self._has_run_a_module = False  # on those batches
        self._predictions = Predictions()
        self._awaits_backward = plan.awaits_backward  # as it does once it has an optimizer
        self._optimizers = Optimizers()
        self._is_compiled = self._repeats_draws = False
        self._unbatched = False
        self._draws = 0
        self._woken: set[nn.Module] = set()
        self._stand_ins = StandIns(plan.remedies, self._recorder, finish) if plan.remedies else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._watch_training()
        self._run_uncompiled()
        self._repeat_draws()
        with ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._before_module))
            stack.enter_context(self._recorder.recording())
            stack.enter_context(register_module_forward_hook(self._after_module))
            stack.enter_context(self._predictions)
            yield

    def loaders(self) -> list[int]:
        return sorted({feeding.loader for feeding in self._feeding})

    def batches(
        self, loader: DataLoader[Any], number: int, own: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        if loader.batch_sampler is None:  # so the dataset gives whole batches
            self._unbatched = True
            return own()
        self.passes += 1
        return self._chosen_batches(loader, _Pass(self.passes, number))

    def _chosen_batches(self, loader: DataLoader[Any], this: _Pass) -> Iterator[Any]:
        samples, training_passes = self.plan.samples, self.plan.training_passes
        is_the_steps = training_passes is None or this.number in training_passes
        if not is_the_steps:
            samples = [LONG] * len(samples)
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)
        try:
            count = min(len(loader), MOST_BATCHES)
        except TypeError:
            count = MOST_BATCHES
        try:
            for _ in range(count):
                self.end_prediction()
                self._note_feeding(this)
                this.pair = self._pair_of(loader, this.loader)
                with self._collating():
                    batch = this.pair.batch(samples)
                # Any torch call widens a tensor to float64. Inside `masked` that would be too late.
                for x in data_of(batch):
                    x.dim()
                self._recorder.restart()
                if self._stand_ins:
                    self._stand_ins.start_batch(is_the_steps)
                reseed()
                yield batch
        finally:
            this.is_open = False
        self.end_prediction()

    def _note_feeding(self, this: _Pass) -> None:
        if self._has_run_a_module:
            self._feeding, self._has_run_a_module = [], False
        others = [other for other in self._feeding if other.is_open and other is not this]
        self._feeding = [*others, this]

    def _pair_of(self, loader: DataLoader[Any], number: int) -> Pair:
        if number in self._pairs:
            return self._pairs[number]
        with self._collating(repeats_draws=False):  # a dataset may draw each sample's size
            samples = draw_samples(loader)
        with self._collating():
            collate = loader.collate_fn
            is_first = number == self.plan.first_loader
            if self.plan.collate and (is_first or not collates(samples, collate)):
                collate = self.plan.collate
            self._pairs[number] = Pair(samples, collate)
        return self._pairs[number]

    @contextmanager
    def _collating(self, repeats_draws: bool = True) -> Iterator[None]:
        """In the script's own precision, and unrecorded. Afterwards the step is on."""
        self._recorder.switch(False)
        torch.set_default_dtype(torch.float32)
        self._repeats_draws, self._draws = repeats_draws, 0
        yield
        self._repeats_draws = False
        torch.set_default_dtype(torch.float64)
        self._recorder.switch(True)

    def _step_to(self, outputs: Any, has_loss: bool) -> Step:
        pairs = [feeding.pair for feeding in self._feeding if feeding.pair]
        pair = max(pairs, key=lambda pair: pair.sizes_vary)
        torch.autograd.backward = self._backward
        trace = self._recorder.finish(outputs, len(self.plan.samples))
        with self._collating():
            other_optimizers = self._optimizers.left_out(self._woken)
            has_random_collate = any(pair.has_random_collate() for pair in pairs)
            fields = [rows for pair in pairs if self.plan.is_mixed for rows in pair.fields()]
            widths = pair.widths() if self.plan.is_mixed else []
        return Step(
            plan=self.plan,
            trace=trace,
            training_passes=[feeding.number for feeding in self._feeding],
            loaders=self.loaders(),
            choices=pair.choices,
            sizes_vary=pair.sizes_vary,
            has_random_collate=has_random_collate,
            has_loss=has_loss,
            is_compiled=self._is_compiled,
            training_ahead="" if has_loss else training_ahead(),
            other_optimizers=other_optimizers,
            fields=fields,
            widths=widths,
        )

    def _at_backward(self, tensors: Any, *_: Any, **__: Any) -> NoReturn:
        if not self._feeding:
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
            self._awaits_backward = True
            self._predictions.clear()
            create(optimizer, *args, **kwargs)
            self._optimizers.add(optimizer)

        torch.optim.Optimizer.__init__ = noting  # type: ignore[method-assign,assignment]

        def before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
            if not (args[1:] or kwargs.get("closure")):  # which would call backward() itself
                self._finish("it calls optimizer.step() with no backward() before it.")

        register_optimizer_step_pre_hook(before_step)

    def _before_module(self, module: nn.Module, args: Any) -> None:
        self._has_run_a_module |= self._recorder.is_on
        if self._recorder.is_on and module not in self._woken:
            self._woken.update(module.modules())
            with self._recorder.paused():
                wake(module.parameters())

    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._awaits_backward or not self._recorder.is_on or self._recorder.is_inside_a_module:
            return
        has_weights = next(module.parameters(), None) is not None
        if has_weights and self._feeding[-1].loader >= self.plan.first_loader:
            self._predictions.add(module, output)
        is_one_layer = next(module.children(), None) is None  # such as a cell that reads a text
        if self._predictions.calls[module] == _MOST_MODEL_CALLS and not is_one_layer:
            self.end_prediction()

    def end_prediction(self) -> None:
        """Without an optimizer, a script's step ends when it is done with a batch."""
        if self._predictions.calls:
            self._finish(self._step_to(self._predictions.tensors(), has_loss=False))

    def _run_uncompiled(self) -> None:
        def compile(model: Any = None, **_: Any) -> Any:
            self._is_compiled |= isinstance(getattr(model, "__self__", model), nn.Module)
            return compile if model is None else model

        def checkpoint(function: Any, *args: Any, **kwargs: Any) -> Any:
            for option in _CHECKPOINT_OPTIONS:
                kwargs.pop(option, None)
            return function(*args, **kwargs)

        torch.compile = compile  # type: ignore[assignment]
        # It would recompute unwatched.
        torch.utils.checkpoint.checkpoint = checkpoint  # type: ignore[assignment]
        # Apple's GPUs have no float64.
        mps: Any = torch.backends.mps
        mps.is_available = wraps(mps.is_available)(lambda: False)

    def _repeat_draws(self) -> None:
        """In a step, each draw from Python or NumPy is the first, so all samples get the same."""
        states = random.getstate(), np.random.get_state()

        def repeated(draw: Callable[..., Any]) -> Callable[..., Any]:
            def first_draw(*args: Any, **kwargs: Any) -> Any:
                is_in_step = self._recorder.is_on or self._repeats_draws
                if is_in_step and self._draws < _MOST_REPEATED_DRAWS:
                    self._draws += 1
                    random.setstate(states[0])
                    np.random.set_state(states[1])
                return draw(*args, **kwargs)

            return first_draw

        for module, names in ((random, _PYTHON_DRAWS), (np.random, _NUMPY_DRAWS)):
            for name in names.split():
                setattr(module, name, repeated(getattr(module, name)))
