"""In a run of the script, put `masked` wrappers where the lines for the report would put them."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ..cure import Remedy, wording
from ..leaks import Recorder


class StandIns:
    """Patches this process for good. `give_up` gets the reason why a wrapper didn't work."""

    def __init__(
        self, remedies: list[Remedy], recorder: Recorder, give_up: Callable[[str], NoReturn]
    ) -> None:
        self._remedies = {remedy.model: remedy for remedy in remedies}
        self._recorder, self._give_up = recorder, give_up
        self._models: list[nn.Module] | None = None  # in the order of their first calls
        self._call = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if remedy := self._remedy_for(module):
                return self._call_masked(module, remedy, args, kwargs)
            return self._call(module, *args, **kwargs)

        nn.Module.__call__ = call  # type: ignore[assignment]

    def start_batch(self, is_the_steps: bool) -> None:
        self._models = [] if is_the_steps else None

    def _remedy_for(self, module: nn.Module) -> Remedy | None:
        if self._models is None or not self._recorder.is_on or self._recorder.is_inside_a_module:
            return None
        if module not in self._models:
            self._models.append(module)
        return self._remedies.get(self._models.index(module))

    def _call_masked(self, model: nn.Module, remedy: Remedy, args: Any, kwargs: Any) -> Any:
        try:
            return remedy.past_a_refusal(lambda: self._call(remedy.wrapped(model), *args, **kwargs))
        except Exception as error:  # the script might catch it
            self._give_up(wording.failure(error))
