"""Refuse to resume with other batches, since Trainer finds its place by counting steps."""

import math
from collections.abc import Mapping
from typing import Any

from .._core.errors import CollateError

_KEY = "TokenBudget"  # in trainer_state.json, beside the callbacks' states


class SameBatches:
    # The Trainer's own.
    args: Any
    state: Any

    # What the meaning of a step count depends on. A subclass with a loader of its own has none.
    _plan: Mapping[str, int] = {}
    _saved_plan: Mapping[str, int] = {}

    def _note_plan(self, sampler: Any, samples: int, budget: int) -> None:
        self._plan = {
            "budget": int(budget),
            "number of samples": samples,
            "number of processes": self.args.world_size,
            "gradient_accumulation_steps": self.args.gradient_accumulation_steps,
            "seed": sampler.seed,
            "number of batches": len(sampler),
            "checksum of the lengths and settings": sampler.state_dict()["fingerprint"],
        }

    def _load_callback_state(self) -> None:
        self._saved_plan = self.state.stateful_callbacks.pop(_KEY, {})
        super()._load_callback_state()  # type: ignore[misc]

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        epochs, batches = super()._init_training_state(*arguments, **options)  # type: ignore[misc]
        if self._plan and self.state.global_step and not self.args.ignore_data_skip:
            self._check_place(epochs + batches / self._plan["number of batches"])
        self.state.stateful_callbacks[_KEY] = self._plan
        return epochs, batches

    def _check_place(self, epoch: float) -> None:
        for name, now in self._plan.items():
            if (saved := self._saved_plan.get(name, now)) != now:
                raise _other_batches(f"its {name} was {saved}, and now is {now}")
        # This shows most changes also for a checkpoint that holds no plan.
        if not math.isclose(epoch, self.state.epoch):
            raise _other_batches(
                f"its step {self.state.global_step} was at epoch {self.state.epoch:.4g}, and now "
                f"is at epoch {epoch:.4g}"
            )


def _other_batches(evidence: str) -> CollateError:
    return CollateError(
        f"TokenBudget can't resume this checkpoint: {evidence}. With other batches, samples would "
        "be lost and repeated.\nFix: resume with the data, budget and number of processes that it "
        "was saved with. Or load its weights with from_pretrained(checkpoint), and start a new run."
    )
