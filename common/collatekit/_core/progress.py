"""How far a training loop has come, when its loader draws batches before they are needed."""

import inspect
from dataclasses import dataclass

from torch.utils.data import DataLoader

from .sizes import check_integer


@dataclass
class Progress:
    """One `for` loop over a sampler.

    A DataLoader with workers asks for `prefetched` batches at the start, and for one more each
    time that it hands a batch to the loop. It goes on asking after the last one:

        asked     0 1 2 3 | 4 5 6 end end end end
        handed            | 0 1 2  3   4   5   6
    """

    epoch: int
    start: int  # the position in the epoch where it began, which is 0 unless it resumed
    prefetched: int = 0
    held: int = 0  # batches that a wrapper around the loader may keep back
    drawn: int = 0
    asked_past_end: int = 0

    @classmethod
    def begin(cls, epoch: int, start: int) -> "Progress":
        """Call it as the first batch is drawn.

        A sampler is never told about its loader. But only a loader that runs ahead draws from
        within its own `__iter__`, so the call stack shows it.
        """
        progress, frame = cls(epoch, start), inspect.currentframe()
        while frame := frame and frame.f_back:
            loader = frame.f_locals.get("self") if frame.f_code.co_name == "__iter__" else None
            if isinstance(loader, DataLoader):
                progress.prefetched = loader.num_workers * (loader.prefetch_factor or 0)
                if frame.f_code.co_flags & inspect.CO_GENERATOR:  # as Accelerate's loader is
                    progress.held = 1
        return progress

    @property
    def is_ahead(self) -> bool:
        """Whether some of the drawn batches may not have reached the loop."""
        return self.asked_past_end < self.prefetched + self.held

    @property
    def most_steps(self) -> int:
        """The most batches that the loop can have had."""
        if self.asked_past_end == 1:  # a generator around the sampler asks only once
            return self.drawn
        return min(self.drawn, self.drawn + self.asked_past_end - self.prefetched)

    def position_after(self, steps_done: int) -> int:
        check_integer("steps_done", steps_done, 0)
        if steps_done > self.most_steps:
            raise ValueError(
                f"steps_done is {steps_done}, but this loop over the loader has had at most "
                f"{self.most_steps} batches, so resuming would lose samples.\n"
                "Fix: count the batches of this loop alone, as enumerate(loader, 1) does, without "
                "those of earlier epochs or from before a resume."
            )
        return self.start + steps_done
