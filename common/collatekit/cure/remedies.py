"""Which models to wrap in `masked`, and how."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor, nn

from ..leaks import Cause, Leak, Trace
from ..leaks.blame import NEGLIGIBLE
from ..leaks.calls import ModelCall, upstream
from ..leaks.matching import SAME
from .finding_masks import Masks, NotTried, find_masks

Result = TypeVar("Result")

# These stay when the padding is gone.
_NOT_FROM_PADDING = {Cause.MATES, Cause.DOCUMENTS, Cause.ROWS_MIXED_UP, Cause.INVERTED_MASK}
_NOT_FROM_PADDING |= {Cause.BY_DESIGN, Cause.UNKNOWN, Cause.COLLATE}


@dataclass
class Evidence:
    """What a comparison found, and the runs that it compared."""

    leaks: list[Leak]
    references: list[Trace]
    mixed: Trace
    fields: list[list[Tensor]] = field(default_factory=list)  # see `find_masks`


@dataclass
class Remedy:
    """One line for the user's script.

    It holds no `ModelCall`, since pickle would have to recurse through every layer behind one.
    """

    model: int  # these four are as in `ModelCall`
    kind: str
    path: str
    variable: str
    masks: Masks | None
    alone: str | list[str] | None = None

    @classmethod
    def for_call(cls, call: ModelCall, masks: Masks | None) -> "Remedy":
        return cls(call.model, call.kind, call.path, call.variable, masks)

    def wrapped(self, model: nn.Module) -> nn.Module:
        from ..masking import masked

        return masked(model, masks=self.masks, alone=() if self.alone is None else self.alone)

    def past_a_refusal(self, run: Callable[[], Result]) -> Result:
        """`run()`, and if that is refused, once more with the `alone=` that the refusal names."""
        from ..masking import UnsupportedOperation

        try:
            return run()
        except UnsupportedOperation as refusal:
            if refusal.alone is None or self.alone is not None:
                raise
            self.alone = refusal.alone
        return run()

    def __str__(self) -> str:
        arguments = [self.variable]
        if self.masks:
            arguments.append(f"masks={self.masks!r}".replace("'", '"'))
        if self.alone is not None:
            arguments.append(f"alone={json.dumps(self.alone, ensure_ascii=False)}")
        return f"masked({', '.join(arguments)})"


def remedies_for(evidence: Evidence) -> list[Remedy]:
    """One for each model that leaks. It raises `NotTried` if `masked` can't help."""
    try:
        from .. import masking  # noqa: F401
    except (ImportError, AttributeError) as error:
        raise NotTried(f"it doesn't load on this torch: {error}") from None
    remedies = []
    for call in leaking_models(evidence):
        own = [trace.model_call_at(call.site) for trace in evidence.references]
        alone = [each.arguments for each in own if each]
        masks = find_masks(alone, call.arguments, evidence.mixed.samples, evidence.fields)
        _require_a_direct_call(call, masks, evidence.mixed)
        remedies.append(Remedy.for_call(call, masks))
    return remedies


def leaking_models(evidence: Evidence) -> list[ModelCall]:
    """The first call of each."""
    calls = evidence.mixed.model_calls
    leaking = []
    for leak in evidence.leaks:
        if leak.cause in _NOT_FROM_PADDING:
            raise NotTried("it only takes the padding away, which isn't the cause here")
        around = [call for call in calls if leak.call.index in call.inside]
        if not around or (leak.in_loss and not around[0].has_weights):
            what = "loss" if leak.in_loss else "leak"
            raise NotTried(f"the {what} lies outside any call of a model, such as model(x)")
        leaking.append(around[0])
    # A report names only the first leak, and a teacher may have the one that its student has.
    leaking += [call for call in calls if _spoils_right_inputs(call, evidence.references)]
    if not leaking:
        raise NotTried("no call of a model, such as model(x), gives a wrong result")

    first = {call.model: call for call in reversed(calls)}
    chosen = [first[model] for model in dict.fromkeys(call.model for call in leaking)]
    if any(call.is_masked for call in chosen):
        raise NotTried("the model is masked already")
    return chosen


def _require_a_direct_call(call: ModelCall, masks: Masks, mixed: Trace) -> None:
    """A trial wraps only the call of the model, and a pasted line wraps its methods too."""
    earlier = mixed.model_calls[: mixed.model_calls.index(call)]
    is_first = not any(each.has_weights for each in earlier)  # masked refuses a layer before it
    for method, names in call.methods.items():
        if not names:
            raise NotTried(f"{method}() gets no tensor, so it would call the model unmasked")
        is_named = any(f".{name}".endswith(f".{key}") for name in names for key in masks)
        if is_named or not is_first:
            raise NotTried(f"it would take over {method}() too, which a trial can't do")


def _spoils_right_inputs(call: ModelCall, references: list[Trace]) -> bool:
    for reference in references:
        own = reference.model_call_at(call.site)
        if own and call.has_weights and not any(each.differs(SAME) for each in own.inputs):
            used = set(upstream(reference.outputs))
            outputs = [output for output in own.outputs.values() if output in used]
            if any(output.size > 1 and output.differs(NEGLIGIBLE) for output in outputs):
                return True
    return False
