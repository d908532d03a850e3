"""Sparse records of different sizes, from the samples to the proof. It needs torch and NumPy.

B records, N ids in all, K targets. Nothing is padded: the ids are joined end to end.

ids      [7, 3, 9]  [5]  [2, 8]
joined    7  3  9    5    2  8
offsets   0          3    4     6
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

IDS, TARGETS = 7000, 10


def make_records(count: int) -> Any:
    """Synthetic records of 1 to 20 ids, whose target is a weighted sum of the ids' effects."""
    rng = np.random.default_rng(0)
    in_use, effects = rng.choice(IDS, 200, replace=False), rng.normal(size=(IDS, TARGETS))
    records = []
    for size in rng.integers(1, 21, count).tolist():
        ids, weights = rng.choice(in_use, size, replace=False), rng.dirichlet(np.ones(size))
        entropy = float(-(weights * np.log(weights)).sum())
        target = weights @ effects[ids] + 0.2 * entropy + rng.normal(0, 0.05, TARGETS)
        records.append(((size, int(ids.max()), ids.tolist(), entropy, weights), target))
    return records  # a list serves as a dataset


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


class Net(nn.Module):
    def __init__(self, size: int = 32) -> None:
        super().__init__()
        # Without include_last_offset, B + 1 offsets would silently give B + 1 rows.
        self.bag = nn.EmbeddingBag(IDS, size, mode="sum", include_last_offset=True)
        self.head = nn.Linear(size + 3, TARGETS)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        # Each record's own ids, weighted and summed. The offsets keep the records apart.
        bags = self.bag(batch["ids"], batch["offsets"], batch["weights"])  # [B, size]
        return self.head(torch.cat([bags, batch["scalars"].log1p()], dim=1))  # [B, K]


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    records = make_records(2400)
    train, test = records[:2000], records[2000:]
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for epoch in range(1, 9):
        for batch in DataLoader(train, batch_size=32, shuffle=True, collate_fn=collate):
            batch = {key: value.to(device) for key, value in batch.items()}
            loss = F.mse_loss(model(batch), batch["target"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.cpu().eval().requires_grad_(False)
    batch = collate(test)
    predictions, means = model(batch), collate(train)["target"].mean(0)
    error = (predictions - batch["target"]).abs().mean()
    baseline = (means - batch["target"]).abs().mean()
    print(f"held-out error: {error:.2f}, baseline (the mean target): {baseline:.2f}")

    # The proof. Scale the weights by the largest in the batch, and it fails.
    for record, in_batch in zip(test, predictions, strict=True):
        torch.testing.assert_close(model(collate([record]))[0], in_batch, atol=1e-4, rtol=0)
    print("Each record gives the same result alone and in a batch.")


if __name__ == "__main__":
    main()
