"""Check again with `masked` in the place of the model that leaks, in the user's own `forward`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from .._core.nested import leaves, mapped
from ..containers import Padded
from ..cure import Evidence, NoSizes, NotTried, Remedy, leaking_models, remedies_for, wording
from ..inference.calling import Forward
from .report import InvarianceReport

Check = Callable[[nn.Module, Forward], InvarianceReport]


def try_masked(
    model: nn.Module, forward: Forward, batch: Any, evidence: Evidence, check: Check
) -> list[str]:
    """The last lines of the report."""
    try:
        remedies = remedies_for(evidence)
    except NotTried as reason:
        if not isinstance(reason, NoSizes) or not _padded_in(batch):
            return wording.not_tried(reason)
        calls = leaking_models(evidence)
        if [call.path for call in calls] != [""]:
            return wording.not_tried(reason)
        remedies = [Remedy.for_call(calls[0], masks=None)]
        forward = _with_padded_arguments(forward)

    def check_masked() -> InvarianceReport:
        with _standing_in(model, remedies) as stand_in:
            return check(stand_in, forward)

    run: Callable[[], InvarianceReport] = check_masked
    if len(remedies) == 1:  # with more, a refusal doesn't say whose it is
        run = partial(remedies[0].past_a_refusal, run)
    try:
        report = run()
    except Exception as error:  # the report on the model itself must not be lost
        return wording.not_cured(remedies, wording.failure(error))
    if not report.ok:
        return wording.not_cured(remedies, wording.difference(report.line))
    lines = wording.cured(remedies)
    if remedies[0].masks is None:
        lines.append("Then give it each Padded whole, in place of its .data.")
    return lines


@contextmanager
def _standing_in(model: nn.Module, remedies: list[Remedy]) -> Iterator[nn.Module]:
    """The model as the remedies' lines would leave it. Afterwards its parts are back."""
    with ExitStack() as stack:
        stand_in = model
        for remedy in remedies:
            path = remedy.path
            part = model.get_submodule(path)
            if path:
                stack.callback(model.set_submodule, path, part)
                model.set_submodule(path, remedy.wrapped(part))
            else:
                stand_in = remedy.wrapped(model)
        yield stand_in


def _padded_in(batch: Any) -> list[Padded]:
    return [part for part in leaves(batch) if isinstance(part, Padded)]


def _with_padded_arguments(forward: Forward) -> Forward:
    """`forward`, in which the model is given each `Padded` whole, in place of its data."""

    def call(model: Any, batch: Any) -> Any:
        whole = {id(padded.data): padded for padded in _padded_in(batch)}

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = mapped((args, kwargs), lambda x: whole.get(id(x), x))
            if not _padded_in((args, kwargs)):
                raise TypeError("forward gives the model no Padded's .data as it is")
            output = model(*args, **kwargs)
            return mapped(output, lambda x: x.data if isinstance(x, Padded) else x)

        return forward(stand_in, batch)

    return call
