"""Synthetic tissue patches of 128 channels, in which a lesion's size in pixels is the label."""

from dataclasses import dataclass

import numpy as np

CHANNELS = 128
SIDES = (16, 56)
DIAMETERS = {"large": (9.0, 12.0), "small": (5.0, 8.0)}  # pixels
SIZES = {"train": 800, "validation": 100, "test": 200}

_BANDS = np.linspace(0, 1, CHANNELS, dtype=np.float32)
# [3, C]: two kinds of healthy tissue, and the lesion
_SPECTRA = np.stack([np.exp(-(((_BANDS - peak) / 0.2) ** 2)) for peak in (0.45, 0.8, 0.15)])


@dataclass(frozen=True)
class Patch:
    """Drawn anew from its seed whenever it is loaded, so the patches take no memory."""

    seed: int
    label: str
    shape: tuple[int, int, int]  # C, H, W

    def identity(self) -> object:
        return self.seed, self.label, self.shape

    def load(self) -> np.ndarray:
        """[W, H, C], float32."""
        rng, (_, height, width) = np.random.default_rng(self.seed), self.shape
        x, y = np.ogrid[:width, :height]
        radius = rng.uniform(*DIAMETERS[self.label]) / 2
        centre_x, centre_y = (rng.uniform(radius, side - 1 - radius) for side in (width, height))
        lesion = np.clip(radius + 0.5 - np.hypot(x - centre_x, y - centre_y), 0, 1)  # [W, H]
        # Waves of any length, so that the texture gives no hint of a patch's scale.
        wave_x, wave_y = rng.uniform(-0.4, 0.4, 2)
        healthy = 0.5 + 0.3 * np.sin(wave_x * x + wave_y * y + rng.uniform(0, 7))
        mixture = np.stack([healthy * (1 - lesion), (1 - healthy) * (1 - lesion), lesion], axis=-1)
        noise = 0.1 * rng.random((width, height, CHANNELS), dtype=np.float32)
        # einsum, since NumPy's @ would start threads that compete with torch's.
        return np.einsum("whk,kc->whc", mixture.astype(np.float32), _SPECTRA) + noise


def synthetic_splits() -> dict[str, list[Patch]]:
    """The same patches every time. A patch's own size is drawn without regard to its label."""
    rng, labels = np.random.default_rng(0), list(DIAMETERS)

    def patch(index: int) -> Patch:
        height, width = rng.integers(*SIDES, size=2, endpoint=True).tolist()
        return Patch(int(rng.integers(2**62)), labels[index % 2], (CHANNELS, height, width))

    return {split: [patch(index) for index in range(size)] for split, size in SIZES.items()}
