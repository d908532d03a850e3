"""One run of a script, in a process of its own. It ends itself, and leaves its outcome in a file.

It ends with `os._exit` and not with an exception, which the script might catch to train on.
"""

import contextlib
import multiprocessing
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from ..leaks.places import owner_of
from . import reading
from .examine import diagnose
from .guards import guard, script_line
from .launching import run_script
from .seeding import make_repeatable
from .step import MOST_BATCHES, Batches, Watcher

JOB, OUTCOME, FETCHING = "job.pickle", "outcome.pickle", "fetching"
_FRAMES_SHOWN = 5


@dataclass
class LoaderJob:
    number: int  # a script's loaders count from 1, in the order in which it first iterates them
    options: dict[str, Any]  # for `diagnose`
    with_model: bool = True


@dataclass
class Stopped:
    """The run gave no result."""

    reason: str  # a sentence, or its end after "because"
    has_failed: bool = False  # the script raised, which another batch might avoid
    shows_output: bool = False
    last_output: list[str] = field(default_factory=list)
    batch_size: int = 0  # of the last loader
    loaders: list[int] = field(default_factory=list)  # that gave the last batches

    def explained(self) -> str:
        if not self.last_output:
            return self.reason
        output = [f"  | {line}" for line in self.last_output]
        return "\n".join([self.reason, "  That run's output ended with:", *output])


@dataclass
class LoaderReport:
    number: int
    heading: str
    with_advice: str
    without_advice: str
    has_problems: bool
    works: bool
    candidates: list[tuple[str, Any]]  # each as code, and as an object


def main(folder: str, seeds: str, *words: str) -> None:
    job = pickle.loads(Path(folder, JOB).read_bytes())

    def finish(outcome: Any) -> NoReturn:
        try:
            outcome = Stopped(outcome) if isinstance(outcome, str) else outcome
            Path(folder, OUTCOME).write_bytes(pickle.dumps(outcome))
            for worker in multiprocessing.active_children():
                worker.terminate()
            sys.stdout.flush()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    guard(Path(folder), finish)
    make_repeatable(Path(seeds))
    if isinstance(job, LoaderJob):
        _stop_at_loader(job, Path(folder), finish)
        finish(_run_to_its_end(list(words)))

    watcher = Watcher(job, finish)
    _replace_batches(watcher.batches)
    with watcher.watching():
        stopped = _run_to_its_end(list(words))
        watcher.end_prediction()
        if stopped and watcher.passes:
            stopped.batch_size, stopped.loaders = watcher.batch_size, watcher.loaders()
        elif stopped:
            stopped.reason = f"the script's set-up doesn't work a second time: {stopped.reason}"
            stopped.has_failed = False
        finish(stopped)


def _run_to_its_end(words: list[str]) -> Stopped | None:
    """How the script failed, if it did."""
    try:
        run_script(words)
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            return _failure(error)
    return None


def _failure(error: BaseException) -> Stopped:
    """It also prints the end of the traceback, without the frames of Python, torch and ours."""
    every = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in every if owner_of(frame.filename) in ("user", "library")]
    lines = traceback.format_list(frames[-_FRAMES_SHOWN:]) + traceback.format_exception_only(error)
    sys.stdout.flush()
    print(*lines, sep="", end="", file=sys.stderr, flush=True)

    users = [frame for frame in frames if owner_of(frame.filename) == "user"]
    place = f" at {os.path.relpath(users[-1].filename)}:{users[-1].lineno}" if users else ""
    reason = f"it fails{place} with {reading.Failure(error).text}"
    return Stopped(reason, has_failed=True, shows_output=True)


def _replace_batches(batches: Batches, in_wrappers: bool = False) -> None:
    """From now on, a pass over a loader gives what `batches` returns."""
    samplers: list[Any] = []  # which a loader shares with one that wraps it

    def number_of(loader: DataLoader[Any]) -> int:
        for number, sampler in enumerate(samplers, 1):
            if sampler is loader.sampler:
                return number
        samplers.append(loader.sampler)
        return len(samplers)

    def replace(cls: Any) -> None:
        own = cls.__iter__
        cls.__iter__ = lambda loader: batches(loader, number_of(loader), lambda: own(loader))

    def on_subclass(cls: Any, **keywords: Any) -> None:
        super(DataLoader, cls).__init_subclass__(**keywords)
        # One that makes its own iterators, as torchdata's does. Others wrap the base class's.
        if "__iter__" in vars(cls) and (in_wrappers or "_get_iterator" in vars(cls)):
            replace(cls)

    replace(DataLoader)
    DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]


def _stop_at_loader(job: LoaderJob, folder: Path, finish: Callable[[Any], NoReturn]) -> None:
    is_examining = False

    def stop_at(
        loader: DataLoader[Any], number: int, own: Callable[[], Iterator[Any]]
    ) -> Iterator[Any]:
        nonlocal is_examining
        if is_examining:
            return own()
        if number < job.number:
            return islice(own(), MOST_BATCHES) if job.with_model else own()
        is_examining = True
        try:
            report = _examine(loader, job)
        except Exception as error:
            finish(f"its loader can't be examined: {error!r}")
        finish(report)

    def refuse_training(*_: Any, **__: Any) -> NoReturn:
        finish(None)

    def note_fetch(indices: Any) -> None:
        with contextlib.suppress(OSError):
            (folder / FETCHING).write_text(str(indices))

    reading.on_fetch = note_fetch
    torch.autograd.backward = refuse_training
    register_optimizer_step_pre_hook(refuse_training)
    _replace_batches(stop_at, in_wrappers=not job.with_model)


def _examine(loader: DataLoader[Any], job: LoaderJob) -> LoaderReport:
    diagnosis = diagnose(loader, **job.options)
    dataset = type(loader.dataset).__name__
    return LoaderReport(
        number=job.number,
        heading=f"DataLoader {job.number} (over {dataset}) is first used at {script_line()}.",
        with_advice=diagnosis.report(),
        without_advice=diagnosis.report(advice=False, model_follows=True),
        has_problems=bool(diagnosis.problems),
        works=diagnosis.loader_works,
        candidates=list(zip(diagnosis.candidates(), diagnosis.candidate_collates(), strict=True)),
    )
