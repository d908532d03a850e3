"""Synthetic records: ids from a large space, and targets that the ids mostly decide."""

import numpy as np

from .records import Record, make_record

SIZES = {"train": 3000, "validation": 400, "test": 400}
DISTINCT_IDS = 300
TARGETS = 10


def synthetic_splits() -> dict[str, list[Record]]:
    """The same records every time, of 0 to 200 ids, with ids up to four billion."""
    rng = np.random.default_rng(0)
    id_values = rng.choice(4_000_000_000, DISTINCT_IDS, replace=False)
    effects = rng.normal(size=(DISTINCT_IDS, TARGETS))

    def record() -> Record:
        count = min(int(rng.lognormal(2, 0.9)), 200)
        chosen = rng.choice(DISTINCT_IDS, count, replace=False)
        weights = rng.dirichlet(np.ones(count)) if count else np.zeros(0)
        target = weights @ effects[chosen] + 0.2 * np.log1p(count) + rng.normal(0, 0.05, TARGETS)
        target[3] = 37.3  # a constant, as real records have them
        return make_record(
            "synthetic", id_values[chosen].tolist(), weights.tolist(), target.tolist()
        )

    return {split: [record() for _ in range(size)] for split, size in SIZES.items()}
