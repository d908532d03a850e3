"""wav2vec2 on clips of mixed lengths: an attention_mask isn't enough, and `masked` is exact.

`python -m recipes.speech facebook/wav2vec2-base-960h` downloads that model, and tries it instead.
"""

import sys

import torch
from torch import Tensor, nn
from transformers import Wav2Vec2Config, Wav2Vec2Model

from collatekit import Pad, masked

RATE = 16_000


def make_clips() -> list[Tensor]:
    """Synthetic clips [T]: a rising tone in noise."""
    times = [torch.arange(int(seconds * RATE)) / RATE for seconds in (1.0, 0.4, 0.7)]
    return [torch.sin(2000 * t * (1 + t)) + 0.3 * torch.randn(len(t)) for t in times]


def make_model(name: str | None = None) -> nn.Module:
    if name:
        return Wav2Vec2Model.from_pretrained(name).eval()
    config = Wav2Vec2Config(
        hidden_size=48, num_hidden_layers=2, intermediate_size=48, conv_dim=(16,) * 7
    )
    return Wav2Vec2Model(config).eval()


@torch.no_grad()
def differences(model: nn.Module, clips: list[Tensor]) -> dict[str, float]:
    """For each way to batch: how far the worst clip's output is from its own alone, relatively."""
    batch = Pad()(clips)
    outputs = {
        "zero padding": model(batch.data),
        # The first layer's GroupNorm averages over all of time, and never gets this mask.
        "with an attention_mask": model(batch.data, attention_mask=batch.mask.long()),
        "masked(model)": masked(model)(batch),
    }
    alone = [model(clip[None]).last_hidden_state[0] for clip in clips]  # each [frames, D]

    def worst(rows: list[Tensor]) -> float:
        pairs = zip(rows, alone, strict=True)
        return max(((row[: len(own)] - own).norm() / own.norm()).item() for row, own in pairs)

    return {way: worst(output.last_hidden_state.unbind()) for way, output in outputs.items()}


def main() -> None:
    torch.manual_seed(0)
    model = make_model(*sys.argv[1:2])
    print("The worst clip differs from itself alone by")
    for way, difference in differences(model, make_clips()).items():
        print(f"{difference:10.4%}  {way}")


if __name__ == "__main__":
    main()
