"""An ordinary training script with one silent fault, for the doctor to find.

collatekit doctor -- recipes/leaky.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 16, padding_idx=0)
        self.output = nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = self.embedding(tokens).sum(1) / tokens.size(1)
        return self.output(pooled)


class Texts(Dataset[dict[str, Tensor]]):
    """Synthetic texts of 3 to 20 tokens. The label says whether their ids are high."""

    def __len__(self) -> int:
        return 256

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(index)
        tokens = torch.randint(1, 50, (3 + index % 18,), generator=generator)
        return {"tokens": tokens, "label": (tokens.float().mean() > 25).long()}


def collate(samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {
        "tokens": pad_sequence([sample["tokens"] for sample in samples], batch_first=True),
        "label": torch.stack([sample["label"] for sample in samples]),
    }


def main() -> None:
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in DataLoader(Texts(), batch_size=16, collate_fn=collate):
        loss = F.cross_entropy(model(batch["tokens"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"last loss: {loss.item():.3f}")


if __name__ == "__main__":
    main()
