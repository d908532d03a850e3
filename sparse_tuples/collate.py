"""The fix in plain PyTorch: join the ids end to end, and note where each record's ids start.

ids      [7, 3, 9]  [5]  [2, 8]
values    7  3  9    5    2  8
offsets   0          3    4     6
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def collate(samples: Sequence[Any]) -> dict[str, Tensor]:
    """Batch records ((count, span, [ids], entropy, array(weights)), array(target))."""
    features, targets = zip(*samples, strict=True)
    counts, spans, ids, entropies, weights = zip(*features, strict=True)
    if list(map(len, ids)) != list(map(len, weights)):  # or a record would get its neighbour's
        raise ValueError("Every record needs one weight per id.")
    scalars = list(zip(counts, spans, entropies, strict=True))
    # Each dtype is spelled out: NumPy's float64 would not pass a float32 layer, and a batch of
    # empty records would otherwise have float ids.
    return {
        "scalars": torch.tensor(scalars, dtype=torch.float32),  # [B, 3]
        "ids": torch.tensor([i for row in ids for i in row], dtype=torch.int64),  # [N]
        "weights": torch.cat([torch.tensor(row, dtype=torch.float32) for row in weights]),  # [N]
        "offsets": torch.tensor([0] + [len(row) for row in ids]).cumsum(0),  # [B + 1]
        "target": torch.stack([torch.tensor(row, dtype=torch.float32) for row in targets]),
    }
