"""Graphs: joined into one large graph, with each one's edges shifted by the nodes before it.

B graphs, N nodes in all, E edges in all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from collatekit import Collate, Pack

FEATURES = 4


def make_samples() -> list[Any]:
    """Synthetic samples {"x": [nodes, features], "edge_index": [2, edges], "y": class}."""
    edges = [[[0], [1]], [[0, 1], [1, 0]], [[], []], [[0, 1, 3], [1, 2, 2]]]
    return [
        {
            "x": torch.randn(n, FEATURES),
            "edge_index": torch.tensor(e, dtype=torch.int64),
            "y": n % 2,
        }
        for n, e in zip((3, 2, 1, 4), edges, strict=True)
    ]


def plain_collate(samples: list[Any]) -> dict[str, Tensor]:
    counts = torch.tensor([len(sample["x"]) for sample in samples])
    # By the number of nodes, not by the largest index: a last node may have no edge.
    starts = counts.cumsum(0) - counts
    edges = [sample["edge_index"] + start for sample, start in zip(samples, starts, strict=True)]
    return {
        "x": torch.cat([sample["x"] for sample in samples]),  # [N, features]
        "edge_index": torch.cat(edges, dim=1),  # [2, E]
        "graph": torch.repeat_interleave(counts),  # [N]
        "y": torch.tensor([sample["y"] for sample in samples]),
    }


COLLATE = Collate({"x": Pack(), "edge_index": Pack(dim=1)})


def kit_collate(samples: list[Any]) -> dict[str, Tensor]:
    batch = COLLATE(samples)
    nodes, edges = batch["x"], batch["edge_index"]
    shifted = edges.values + nodes.offsets[edges.batch_index]
    return {"x": nodes.values, "edge_index": shifted, "graph": nodes.batch_index, "y": batch["y"]}


class Model(nn.Module):
    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.own, self.message = nn.Linear(FEATURES, size), nn.Linear(FEATURES, size)
        self.output = nn.Linear(size, 2)

    def states(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        return self.own(x).index_add(0, target, self.message(x[source])).relu()  # [N, D]

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """[B], each graph's loss."""
        nodes, graph = self.states(batch["x"], batch["edge_index"]), batch["graph"]
        sums = nodes.new_zeros(len(batch["y"]), nodes.shape[1]).index_add(0, graph, nodes)
        means = sums / graph.bincount(minlength=len(sums)).clamp(min=1)[:, None]  # [B, D]
        return F.cross_entropy(self.output(means), batch["y"], reduction="none")


class KitModel(Model):
    """The same on COLLATE's own batch, which pools in one call."""

    def forward(self, batch: dict[str, Any]) -> Tensor:
        nodes, edges = batch["x"], batch["edge_index"]
        states = self.states(nodes.values, edges.values + nodes.offsets[edges.batch_index])
        means = nodes.with_values(states).mean()  # [B, D]
        return F.cross_entropy(self.output(means), batch["y"], reduction="none")


def main() -> None:
    batch = kit_collate(make_samples())
    print(f"edges {batch['edge_index'].tolist()}, graph of each node {batch['graph'].tolist()}")
    print(f"loss {Model()(batch).mean():.3f}")


if __name__ == "__main__":
    main()
