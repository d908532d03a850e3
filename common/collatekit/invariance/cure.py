"""Put `masked(model)` in the model's place, in the user's own `forward`."""

from typing import Any

from .._core.nested import leaves, mapped
from ..containers import Padded
from ..inference.calling import Forward


def padded_in(batch: Any) -> list[Padded]:
    return [part for part in leaves(batch) if isinstance(part, Padded)]


def with_padded_arguments(forward: Forward) -> Forward:
    """`forward`, in which the model is given each `Padded` whole, in place of its data."""

    def call(model: Any, batch: Any) -> Any:
        whole = {id(padded.data): padded for padded in padded_in(batch)}

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = mapped((args, kwargs), lambda x: whole.get(id(x), x))
            if not padded_in((args, kwargs)):
                raise TypeError("forward gives the model no Padded's .data as it is")
            output = model(*args, **kwargs)
            return mapped(output, lambda x: x.data if isinstance(x, Padded) else x)

        return forward(stand_in, batch)

    return call
