"""What a run leaves behind: its torch calls, and which result went into which call."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from .places import Place

FLOAT32_ROUNDING = 1e-6  # relative


@dataclass(frozen=True)
class Reshape:
    place: Place
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def swaps_sizes(self) -> bool:
        """As from [B, L, D] to [B, D, L], which takes a transpose."""
        before, after = ([n for n in shape if n != 1] for shape in (self.before, self.after))
        return before != after and sorted(before) == sorted(after)


@dataclass(eq=False)
class Call:
    """One result of one torch call. A call with several results has one of these for each."""

    name: str  # such as "conv1d", or "input" for a tensor that no recorded call made
    site: str  # the same in every run for the same operation, line, callers and module
    turn: int  # how often this site had run before, as in a loop
    place: Place
    inputs: list["Call"]
    shape: tuple[int, ...]
    is_learned: bool  # whether a parameter went into it, here or earlier
    index: int = 0  # in the order of the run
    value: np.ndarray | None = None  # all of it, if it is small
    sample: np.ndarray | None = None  # of the values that the output uses, in a reference
    gap: float | None = None  # how far those are from the batch's, or None if not compared
    missing: float = 0.0  # the share of them that didn't turn up there
    has_nan: bool = False
    gradient: float | None = None  # its largest entry, if there was a backward pass
    reshape: Reshape | None = None  # the last view() or reshape() of it, which is no call itself
    facts: dict[str, Any] = field(default_factory=dict)  # see facts.py

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def differs(self, tolerance: float) -> bool:
        """Whether some of its values didn't turn up in the mixed batch."""
        if not self.is_learned:  # the batch was collated in float32, as with lengths / longest
            tolerance = max(tolerance, FLOAT32_ROUNDING)
        return self.gap is not None and self.gap > tolerance


@dataclass(eq=False)
class ModelCall:
    """One call of a module from outside any other module."""

    site: str
    model: int  # a run's models count from 0, in the order of their first calls
    kind: str  # its class
    has_weights: bool
    is_masked: bool
    inside: range  # the indices of the torch calls that it made
    path: str  # its name in the module that `check_invariance` was given
    inputs: list[Call] = field(default_factory=list)
    outputs: dict[str, Call] = field(default_factory=dict)  # by the site that `masked` gives each
    # The rest is only known for the first call at a site.
    arguments: dict[str, Tensor] = field(default_factory=dict)
    variable: str = ""  # as the script names it
    methods: dict[str, list[str]] = field(default_factory=dict)  # see `running_methods`


@dataclass(eq=False)
class Trace:
    calls: list[Call] = field(default_factory=list)
    model_calls: list[ModelCall] = field(default_factory=list)
    outputs: list[Call] = field(default_factory=list)  # the losses, or what the model returned
    model_outputs: dict[Call, np.ndarray | None] = field(default_factory=dict)  # but for scalars
    returned: list[Call] = field(default_factory=list)  # those of them from an outermost module
    samples: int = 1  # in its batch
    share: float = 1.0  # for a reference: how many times its batch is in the mixed batch
    statistics: dict[str, Any] = field(default_factory=dict)  # of each BatchNorm
    weights: dict[str, float] = field(default_factory=dict)  # a checksum of those of each site
    has_nan_gradient: bool = False
    has_float32: bool = False  # for a kernel that has no float64
    _by_site: dict[str, list[Call]] = field(default_factory=lambda: defaultdict(list))

    def add(self, call: Call) -> None:
        call.index, call.turn = len(self.calls), len(self._by_site[call.site])
        self.calls.append(call)
        self._by_site[call.site].append(call)

    def at(self, site: str) -> list[Call]:
        return self._by_site.get(site, [])

    def twin_of(self, call: Call) -> Call | None:
        """This run's call that corresponds to a `call` of another run."""
        own = self.at(call.site)
        return own[call.turn] if call.turn < len(own) else None

    def model_call_at(self, site: str) -> ModelCall | None:
        return next((call for call in self.model_calls if call.site == site), None)

    def take_whole(self, sites: set[str]) -> None:
        """Make the model calls at `sites` look as those of `masked` do, which hide their inside."""
        for model_call in self.model_calls:
            if model_call.site in sites:
                for site, call in model_call.outputs.items():
                    call.name, call.site, call.inputs = "forward", site, model_call.inputs
                    call.is_learned, call.facts = model_call.has_weights, {}
                as_masked(list(model_call.outputs.values()))
        calls, self.calls, self._by_site = self.calls, [], defaultdict(list)
        for call in calls:
            self.add(call)

    def users_of(self, call: Call) -> list[Call]:
        """The calls that take its result on the way to the outputs."""
        return [later for later in upstream(self.outputs) if call in later.inputs]

    def reached_by(self, call: Call) -> set[Call]:
        """The call, and all that is made from it on the way to the outputs."""
        reached = {call}
        for later in upstream(self.outputs):
            if not reached.isdisjoint(later.inputs):
                reached.add(later)
        return reached

    def __getstate__(self) -> dict[str, Any]:
        # The calls come first and in order, so pickle never has to recurse through their inputs.
        return {"calls": self.calls, **vars(self), "_by_site": dict(self._by_site)}


def as_masked(outputs: list[Call]) -> None:
    """Mark what a masked model returns. Its loss counts as made of its other results."""
    others = [call for call in outputs if call.size > 1]
    for call in outputs:
        call.facts["is_masked"] = True
        if call.size == 1:
            call.inputs = [*call.inputs, *others]


def upstream(
    starts: Iterable[Call], follows: Callable[[Call], bool] = lambda call: True
) -> list[Call]:
    """`starts` and what went into them, in the order of the run, as far as `follows` holds."""
    found: set[Call] = set()
    waiting = list(starts)
    while waiting:
        call = waiting.pop()
        if call not in found and follows(call):
            found.add(call)
            waiting += call.inputs
    return sorted(found, key=lambda call: call.index)
