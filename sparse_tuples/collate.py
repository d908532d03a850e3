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
    lengths = torch.tensor([0, *map(len, ids)])

    # Each dtype is spelled out: NumPy's float64 would not pass a float32 layer, and a batch of
    # empty records would otherwise have float ids.
    def floats(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32)

    return {
        "scalars": floats(list(zip(counts, spans, entropies, strict=True))),  # [B, 3]
        "ids": torch.tensor([i for record in ids for i in record], dtype=torch.int64),  # [N]
        "weights": torch.cat([floats(record) for record in weights]),  # [N]
        "offsets": lengths.cumsum(0),  # [B + 1]
        "target": torch.stack([floats(target) for target in targets]),  # [B, K]
    }
