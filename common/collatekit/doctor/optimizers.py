"""Notice a second model with an optimizer of its own, which a later backward() would train."""

from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from .guards import script_line


class Optimizers:
    def __init__(self) -> None:
        self._lines: WeakKeyDictionary[Optimizer, str] = WeakKeyDictionary()

    def add(self, optimizer: Optimizer) -> None:
        self._lines[optimizer] = script_line()

    def left_out(self, modules: set[nn.Module]) -> list[str]:
        """Where each was made whose parameters the step's loss doesn't reach.

        Call it after the backward pass, with the modules that ran. One that has a gradient counts
        whole, with its unused and its frozen parts.
        """
        reached: set[Tensor] = set()
        for module in modules:
            if any(weight.grad is not None for weight in module.parameters()):
                reached.update(module.parameters())
        lines = []
        for optimizer, line in self._lines.items():
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            if not any(weight.grad is not None or weight in reached for weight in weights):
                lines.append(line)
        # If none is reached, they hold copies of the weights, or the backward pass has failed.
        return lines if len(lines) < len(self._lines) else []
