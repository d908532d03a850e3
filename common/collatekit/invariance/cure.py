"""Try whether `masked(model)` in the model's place, in the user's own `forward`, cures a leak."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.nested import leaves, mapped
from ..containers import Padded
from ..inference.calling import Forward
from .report import InvarianceReport

Check = Callable[[nn.Module, Forward], InvarianceReport]


def try_masked(model: nn.Module, forward: Forward, batch: Any, check: Check) -> str | None:
    """A last line for the report, or None if the batch has no `Padded` to give to `masked`."""
    if not _padded_in(batch):
        return None
    try:
        from ..masking import UnsupportedOperation, masked
    except (ImportError, AttributeError) as error:
        return f"masked(model) wasn't tried, since it doesn't load on this torch: {error}"
    try:
        report = check(masked(model), _with_padded_arguments(forward))
    except UnsupportedOperation as refusal:
        return f"masked(model) refuses it {refusal}".replace("\nFix: ", " To get past that: ")
    except Exception as error:  # the report on the model itself must not be lost
        return f"masked(model) can't take its place in this forward: {error}"
    if report.ok:
        return "masked(model) cures it. Give that each Padded whole, in place of its .data."
    return "masked(model) doesn't cure it."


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
