"""Let Lightning count the samples of a field that is a list.

`self.log` weighs each batch by its size, which Lightning takes from the first tensor that it finds.
In a list with one entry per sample, that is the length of the first sample. Lightning has no hook
for this, so its search is wrapped. Every batch without such a list is treated as before.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

_MODULES = ("lightning.pytorch.utilities.data", "pytorch_lightning.utilities.data")


def count_as_samples(cls: type) -> None:
    """Have Lightning take the length of a `cls` for the batch size, if Lightning is loaded."""
    for name in _MODULES:
        module: Any = sys.modules.get(name)
        search = getattr(module, "_extract_batch_size", None)
        if search and not hasattr(search, "counts_lists"):
            module._extract_batch_size = _counting(cls, search)


def _counting(cls: type, search: Callable[[Any], Iterator[Any]]) -> Callable[[Any], Iterator[Any]]:
    def batch_sizes(batch: Any) -> Iterator[Any]:
        return iter([len(batch)]) if isinstance(batch, cls) else search(batch)  # type: ignore[arg-type]

    batch_sizes.counts_lists = True  # type: ignore[attr-defined]
    return batch_sizes
