"""Score predictions of several targets at once."""

from torch import Tensor


def score(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    """R² is the mean over the targets that vary, and 0 if none does. Both inputs are [N, K]."""
    errors, targets = predictions.double() - targets.double(), targets.double()
    varies = targets.amax(0) > targets.amin(0)
    explained = 1 - errors.square().mean(0) / targets.var(0, correction=0)
    return {
        "r2": explained[varies].mean().item() if varies.any() else 0.0,
        "mae": errors.abs().mean().item(),
    }
