"""A regression model that gives a record the same result packed, padded or alone.

B records, N ids in all, L ids in the longest record, D embedding size, K targets.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compress(values: Tensor) -> Tensor:
    """A logarithm that also takes zero and negative numbers."""
    return values.sign() * values.abs().log1p()


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, and 0 where that isn't finite, as for an empty record or a constant."""
    return values.reciprocal().nan_to_num(posinf=0)


def spread(values: Tensor) -> Tensor:
    """Each column's standard deviation, and exactly 0 for a constant, which rounding may miss."""
    return values.std(0, correction=0) * (values.amax(0) > values.amin(0))


class BagRegressor(nn.Module):
    known_ids: Tensor
    scalar_mean: Tensor
    scalar_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor

    def __init__(
        self,
        known_ids: Tensor,
        targets: int,
        size: int = 64,
        hidden: int = 128,
        dropout: float = 0.5,
    ) -> None:
        """Only `known_ids` get a row of the embedding, so an id may be as large as it likes."""
        super().__init__()
        self.dropout = dropout
        self.register_buffer("known_ids", known_ids.unique())  # sorted
        # Row 0 is for unknown ids. Without include_last_offset, B + 1 offsets give B + 1 rows.
        rows = len(self.known_ids) + 1
        self.bag = nn.EmbeddingBag(rows, size, mode="sum", include_last_offset=True)
        nn.init.normal_(self.bag.weight, std=0.02)
        self.head = nn.Sequential(
            nn.Linear(size + 1 + 3, hidden),
            nn.GELU(),
            nn.Linear(hidden, hidden),
            nn.GELU(),
            nn.Linear(hidden, targets),
        )
        self.register_buffer("scalar_mean", torch.zeros(3))
        self.register_buffer("scalar_scale", torch.ones(3))
        self.register_buffer("target_mean", torch.zeros(targets))
        self.register_buffer("target_scale", torch.ones(targets))

    def fit_scales(self, scalars: Tensor, targets: Tensor) -> None:
        """Standardise by the training data. A constant gets scale 0: it is predicted exactly."""
        scalars, targets = compress(scalars.double()), targets.double()
        self.scalar_mean.copy_(scalars.mean(0))
        self.scalar_scale.copy_(spread(scalars))
        self.target_mean.copy_(targets.mean(0))
        self.target_scale.copy_(spread(targets))

    def forward(
        self,
        scalars: Tensor,
        ids: Tensor,
        weights: Tensor,
        offsets: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Predictions [B, K], from `scalars` [B, 3], and `ids` and `weights` in one of three forms:

        packed     [N], with `offsets` [B + 1]
        padded     [B, L], with `mask` [B, L]
        same size  [B, L]
        """
        if offsets is None:  # a rectangle is packed records of one length
            if mask is not None:
                weights = weights.masked_fill(~mask, 0)  # so the padding adds nothing to any sum
            offsets = torch.arange(len(ids) + 1, device=ids.device) * ids.shape[1]
            ids, weights = ids.flatten(), weights.flatten()

        rows = self.rows_of(ids)
        weights = weights * (rows > 0)  # an unknown id has nothing to say
        # Weights may be shares or raw counts, so each record is scaled by its own total.
        owner = torch.repeat_interleave(offsets.diff(), output_size=len(ids))  # [N]
        total = scalars.new_zeros(len(scalars)).index_add(0, owner, weights.abs())  # [B]
        shares = weights.sign() * (weights.abs() * reciprocal(total)[owner]).sqrt()
        bags = self.bag(rows, offsets, F.dropout(shares, self.dropout, self.training))  # [B, D]

        scalars = (compress(scalars) - self.scalar_mean) * reciprocal(self.scalar_scale)
        features = torch.cat([bags, total.log1p()[:, None] / 10, scalars], dim=1)
        return self.target_mean + self.target_scale * self.head(features)

    def rows_of(self, ids: Tensor) -> Tensor:
        """Each id's row in the embedding, or 0 if it is unknown."""
        below = torch.searchsorted(self.known_ids, ids)  # how many known ids are smaller
        up_to = torch.searchsorted(self.known_ids, ids, right=True)  # smaller, or equal
        return torch.where(up_to > below, up_to, 0)

    def losses(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """[B], the mean squared error in units of each target's spread."""
        return ((predictions - targets) * reciprocal(self.target_scale)).square().mean(1)
