"""An ordinary training script with one silent fault, for the doctor to find.

collatekit doctor -- recipes/leaky.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 16, padding_idx=0)
        self.output = nn.Linear(16, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = self.embedding(tokens).sum(1) / tokens.size(1)
        return self.output(pooled)


def collate(samples: list[tuple[Tensor, int]]) -> dict[str, Tensor]:
    tokens, labels = zip(*samples, strict=True)
    return {"tokens": pad_sequence(list(tokens), batch_first=True), "labels": torch.tensor(labels)}


def main() -> None:
    torch.manual_seed(0)
    texts = [torch.randint(1, 50, (3 + index % 18,)) for index in range(256)]  # synthetic
    dataset = [(tokens, int(tokens.float().mean() > 25)) for tokens in texts]
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for batch in DataLoader(dataset, batch_size=16, collate_fn=collate):  # type: ignore[arg-type,var-annotated]
        loss = F.cross_entropy(model(batch["tokens"]), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"last loss: {loss.item():.3f}")


if __name__ == "__main__":
    main()
