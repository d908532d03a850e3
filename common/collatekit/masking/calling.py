"""A runner for any method of the model, and for outputs that go back as plain tensors."""

from dataclasses import dataclass
from typing import Any

from .dispatch import EscapeGuard, RouteSizes
from .plain_outputs import taken_apart
from .running import Runner
from .table import Call, Func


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
