"""The fix in plain PyTorch: squeeze the leading 1, then `pad_sequence`."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Collater:
    """Batch samples {"input": [1, L], "output": [1, L']}, time-major.

    A class, not a closure, so that DataLoader workers can pickle it.
    """

    def __init__(self, pad_index: int) -> None:
        self.pad_index = pad_index

    def __call__(self, samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        batch = {}
        for key in ("input", "output"):
            # pad_sequence pads dim 0, so the length must come first. A bare squeeze() would also
            # remove the length of a one-token sentence.
            sequences = [sample[key].squeeze(0) for sample in samples]  # [1, L] -> [L]
            batch[key] = pad_sequence(sequences, batch_first=False, padding_value=self.pad_index)
            batch[f"{key}_lengths"] = torch.tensor([len(sequence) for sequence in sequences])
        return batch  # tokens [L, B], lengths [B]
