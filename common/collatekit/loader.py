"""`ResumableLoader`: a DataLoader that Lightning resumes at the right batch, with workers too."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader

from ._core.epochs import EpochSampler


class ResumableLoader(DataLoader[Any]):
    """A DataLoader that counts the batches it hands out, so that it resumes with the next one.

    Lightning saves its state in each checkpoint. It takes the arguments of a DataLoader. Its
    `batch_sampler` must be a `BucketBatchSampler` or a `PackBatchSampler` with one size for each
    sample of the dataset, and `in_order` must stay True.

    >>> from collatekit import BucketBatchSampler
    >>> def make():
    ...     sampler = BucketBatchSampler([9, 2, 8, 3], batch_size=2, shuffle=False)
    ...     return ResumableLoader("abcd", batch_sampler=sampler)
    >>> stopped, resumed = make(), make()
    >>> next(iter(stopped))
    ['a', 'c']
    >>> resumed.load_state_dict(stopped.state_dict())
    >>> list(resumed)
    [['b', 'd']]
    """

    _state: dict[str, int] | None = None  # after the latest batch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so the workers start with the first batch. Lightning calls iter() before
        # set_epoch(), and workers that started then would read the wrong epoch.
        sampler = self._epoch_sampler()
        for steps_done, batch in enumerate(super().__iter__(), 1):
            state = sampler.state_dict(steps_done)
            if state["position"] == len(sampler):  # between epochs, the settings may change
                state = sampler._state_at(state["epoch"] + 1, 0)
            self._state = state
            yield batch

    def state_dict(self) -> dict[str, int]:
        """Return the sampler's state as of the last batch that was handed out."""
        return self._state or self._epoch_sampler().state_dict()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next `for` loop go on from `state`, which `state_dict` returned."""
        self._epoch_sampler().load_state_dict(state)
        self._state = None

    def _epoch_sampler(self) -> EpochSampler:
        if not isinstance(self.batch_sampler, EpochSampler) or not self.in_order:
            raise TypeError(
                "ResumableLoader needs a BucketBatchSampler or a PackBatchSampler as its "
                "batch_sampler, and in_order=True. For anything else, use a DataLoader."
            )
        count = self.batch_sampler._sizes.shape[1]
        if isinstance(self.dataset, Sized) and len(self.dataset) != count:
            raise ValueError(
                f"The sampler has {count:,} sizes, and the dataset has {len(self.dataset):,} "
                "samples.\nFix: give the sampler one size for each sample of this dataset. To use "
                "only some of them, give the loader a Subset."
            )
        return self.batch_sampler
