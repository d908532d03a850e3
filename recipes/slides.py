"""Survival from whole-slide images: bags of patch features that differ a hundredfold in size.

Bags usually run one at a time, to avoid padding. A Cox loss compares patients with each other, so
it needs a real batch, which packing gives with no padding.
B patients, N patches in all, P patients who have clinical data.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from collatekit import Collate, Maybe, Pack, Stack, predict

FEATURES, CLINICAL = 16, 2
COLLATE = Collate({"patches": Pack(), "clinical": Maybe(Stack(), shape=(CLINICAL,))})


def make_samples(count: int) -> Any:
    """Synthetic patients. A tenth of the patches are tumour, and only they show its grade."""
    samples = []
    for _ in range(count):
        patches, grade = torch.randn(int(20 * 100 ** torch.rand(())), FEATURES), torch.randn(())
        patches[::10, :2] += torch.tensor([4, 2 * grade])
        clinical = torch.randn(CLINICAL)
        death = torch.empty(()).exponential_() / (1.5 * grade + clinical[0]).exp()
        last_seen = 3 * torch.empty(()).exponential_()
        sample = {"patches": patches, "time": min(death, last_seen), "died": death <= last_seen}
        samples.append(sample | ({"clinical": clinical} if torch.rand(()) < 0.6 else {}))
    return samples


class Model(nn.Module):
    def __init__(self, size: int = 32) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(FEATURES, size), nn.ReLU())
        self.attend = nn.Sequential(nn.Linear(size, size), nn.Tanh(), nn.Linear(size, 1))
        self.clinical, self.risk = nn.Linear(CLINICAL, size), nn.Linear(size, 1)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[B], each patient's log risk."""
        bags, clinical = batch["patches"], batch["clinical"]
        patches = self.embed(bags.values)  # [N, D]
        weights = bags.with_values(self.attend(patches)).softmax().values  # [N, 1], within each bag
        slides = bags.with_values(weights * patches).sum()  # [B, D]
        known = self.clinical(clinical.values.to(slides))  # [P, D]
        return self.risk(slides + clinical.with_values(known).sum())[:, 0]  # 0 where it is missing


def cox_loss(risk: Tensor, time: Tensor, died: Tensor) -> Tensor:
    """Each death, among all who were still followed then. Ties are handled as Breslow does."""
    at_risk = time[:, None] <= time  # [B, B]
    others = torch.where(at_risk, risk, -torch.inf).logsumexp(1)
    return (others - risk)[died].sum() / died.sum().clamp(min=1)


def concordance(risk: Tensor, time: Tensor, died: Tensor) -> float:
    """Of the pairs in which one is known to have died first, the share that has the higher risk."""
    pairs = died[:, None] & (time[:, None] < time)
    return ((risk[:, None] - risk).sign()[pairs].mean().item() + 1) / 2


def main() -> None:
    torch.manual_seed(0)
    train, test, model = make_samples(256), make_samples(128), Model()
    sizes = [len(sample["patches"]) for sample in test]
    print(f"bags of {min(sizes)} to {max(sizes):,} patches")

    # Random batches: grouped by size, a patient would only ever be compared with similar slides.
    loader = DataLoader(train, batch_size=32, shuffle=True, collate_fn=COLLATE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(12):
        for batch in loader:
            optimizer.zero_grad()
            cox_loss(model(batch), batch["time"], batch["died"]).backward()
            optimizer.step()

    risk = torch.stack(predict(model, test, COLLATE))
    alone = torch.stack(predict(model, test, COLLATE, batch_size=1))
    outcomes = COLLATE(test)
    score = concordance(risk, outcomes["time"], outcomes["died"])
    print(f"held-out concordance {score:.2f}, where chance gives 0.50")
    print(f"a patient's risk differs from that patient's alone by {(risk - alone).abs().max():.0e}")


if __name__ == "__main__":
    main()
