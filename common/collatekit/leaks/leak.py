"""What is found: a call, and the cause for which it is blamed."""

from dataclasses import dataclass
from enum import Enum, auto

from .calls import Call


class Cause(Enum):
    PADDING = auto()
    MATES = auto()  # even a sample that isn't padded changes
    DOCUMENTS = auto()  # the same, among packed samples
    STATISTICS = auto()  # padding enters a BatchNorm's
    COULD_WIN = auto()  # padding enters a max, and only happens to lose
    LOOP = auto()  # a loop carries a state on through the padded steps
    POSITIONS = auto()  # a rotary embedding counts the padding, outside an attention
    COLLATE = auto()  # the model's input already depends on the padding, at real positions
    NAN = auto()
    INVERTED_MASK = auto()  # an attention masks every key, even without padding
    PADDED_CLASSES = auto()  # a loss chooses among the positions, as for an answer's start
    PADDED_COUNT = auto()  # a sum over real positions is divided by the number of all
    ROWS_MIXED_UP = auto()  # predictions meet other samples' targets
    BY_DESIGN = auto()  # a loss compares the samples. That is no leak.
    UNKNOWN = auto()  # values differ that no recorded call made. That may be no leak.


class Sign(Enum):
    """What else was seen, where the usual advice for the cause and the operation wouldn't fit."""

    RANDOM = auto()  # an input differs between copies of one sample
    MIXUP = auto()
    ALONG_THE_BATCH = auto()  # an RNN or an attention takes the samples for its steps
    LOOSE_MASK = auto()  # a mask keeps more positions in the batch than for the samples alone


@dataclass(frozen=True)
class Leak:
    call: Call  # in the mixed batch
    cause: Cause
    in_loss: bool = False
    size: float | None = None  # relative
    reference: int = 0  # which of them it changes
    wrong_pad_id: tuple[Call, int] | None = None  # the call that expects another, and the real one
    moved_by: Call | None = None  # such as a flip before it, which puts the padding first
    sign: Sign | None = None

    @property
    def is_fault(self) -> bool:
        return self.cause not in (Cause.BY_DESIGN, Cause.UNKNOWN)
