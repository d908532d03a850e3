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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

from . import reading
from .examine import diagnose
from .guards import guard
from .launching import run_script
from .seeding import make_repeatable
from .step import Plan, Watcher

JOB, OUTCOME, FETCHING = "job.pickle", "outcome.pickle", "fetching"


@dataclass
class LoaderJob:
    nth: int
    options: dict[str, Any]  # for `diagnose`


@dataclass
class Stopped:
    """The run gave no result."""

    reason: str  # a sentence, or its end after "because"
    has_failed: bool = False  # the script raised, which another batch might avoid
    batch_size: int = 0


@dataclass
class LoaderReport:
    dataset: str
    with_advice: str
    without_advice: str
    before_model: str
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
    watcher = None
    try:
        if isinstance(job, Plan):
            watcher = Watcher(job, finish)
            _replace_batches(watcher.batches)
            with watcher.watching():
                _run_to_its_end(list(words))
        else:
            _stop_at_loader(job, Path(folder), finish)
            _run_to_its_end(list(words))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        if watcher and not watcher.passes:
            finish(f"the script's set-up doesn't work a second time: {_failure(error)}")
        finish(Stopped(_failure(error), True, watcher.batch_size if watcher else 0))
    finish(None)


def _run_to_its_end(words: list[str]) -> None:
    try:
        run_script(words)
    except SystemExit as ending:
        if ending.code:
            raise


def _failure(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
    place = f" at {os.path.relpath(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return f"it fails{place} with {reading.Failure(error).text}"


def _is_users(frame: traceback.FrameSummary) -> bool:
    ours = str(Path(__file__).parent.parent)
    return not frame.filename.startswith((ours, "<")) and "-packages" not in frame.filename


def _replace_batches(batches: Callable[[DataLoader[Any]], Iterator[Any] | None]) -> None:
    """Where `batches` returns something, a pass over a loader gives that."""

    def replace(cls: Any) -> None:
        own = cls.__iter__
        cls.__iter__ = lambda loader: batches(loader) or own(loader)

    def on_subclass(cls: Any, **keywords: Any) -> None:
        super(DataLoader, cls).__init_subclass__(**keywords)
        # One that makes its own iterators, as torchdata's does. Others call on the base class's.
        if "__iter__" in vars(cls) and "_get_iterator" in vars(cls):
            replace(cls)

    replace(DataLoader)
    DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment]


def _stop_at_loader(job: LoaderJob, folder: Path, finish: Callable[[Any], NoReturn]) -> None:
    iterated: list[DataLoader[Any]] = []

    def stop_at(loader: DataLoader[Any]) -> None:
        if len(iterated) == job.nth or any(loader.sampler is other.sampler for other in iterated):
            return  # the doctor's own loader, or one that was passed over already
        iterated.append(loader)
        if len(iterated) < job.nth:
            return
        try:
            report = _examine(loader, job.options)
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
    _replace_batches(stop_at)


def _examine(loader: DataLoader[Any], options: dict[str, Any]) -> LoaderReport:
    diagnosis = diagnose(loader, **options)
    return LoaderReport(
        dataset=type(loader.dataset).__name__,
        with_advice=diagnosis.report(),
        without_advice=diagnosis.report(advice=False),
        before_model=diagnosis.report(advice=False, model_follows=True),
        has_problems=bool(diagnosis.problems),
        works=diagnosis.loader_works,
        candidates=list(zip(diagnosis.candidates(), diagnosis.candidate_collates(), strict=True)),
    )
