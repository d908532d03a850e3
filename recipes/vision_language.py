"""A vision-language model on samples with none to three images of mixed sizes.

The text is padded, and the images are not. Qwen2-VL takes the patches of all images joined, and
deals them out to the image tokens of the batch, row by row. So they must stay in sample order.

    input_ids      t i i t . .       pixel_values    A A B B B
                   t t t . . .       image_grid_thw  A, B
                   i i i t t t       (t is text, i an image token, . padding)

The model is tiny, with random weights. It needs transformers, and downloads nothing.
B samples, L tokens, I images in all, P patches in all, D numbers in a patch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration, Qwen2VLImageProcessor

from collatekit import Collate, Maybe, Pack, Pad

START, IMAGE, END, WORDS, IGNORE = 1, 2, 3, 20, -100  # the words are the ids after END
PROCESSOR = Qwen2VLImageProcessor()


def make_sample(sizes: list[tuple[int, int]], words: int) -> dict[str, Tensor]:
    """Synthetic images of these heights and widths, and then a text about them."""
    images, ids = {}, []
    if sizes:
        pictures = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
        images = PROCESSOR(pictures, return_tensors="pt")  # pixel_values and image_grid_thw
        for grid in images["image_grid_thw"]:
            tokens = int(grid.prod()) // PROCESSOR.merge_size**2  # one for every 2 x 2 patches
            ids += [START, *[IMAGE] * tokens, END]
    text = torch.randint(END + 1, WORDS, (words,)).tolist()
    input_ids = torch.tensor(ids + text)
    return {
        "input_ids": input_ids,
        "mm_token_type_ids": (input_ids == IMAGE).long(),
        "labels": torch.tensor([IGNORE] * len(ids) + text),
        **images,
    }


def make_samples() -> list[Any]:
    return [
        make_sample([(60, 110)], words=3),
        make_sample([], words=5),
        make_sample([(56, 56), (140, 50), (90, 90)], words=2),
        make_sample([(110, 60), (56, 90)], words=4),
    ]


def plain_collate(samples: list[Any]) -> dict[str, Tensor | None]:
    def padded(name: str, value: int) -> Tensor:
        rows = [sample[name] for sample in samples]
        return pad_sequence(rows, batch_first=True, padding_value=value)

    def joined(name: str) -> Tensor | None:
        parts = [sample[name] for sample in samples if name in sample]
        return torch.cat(parts) if parts else None  # an empty tensor would crash the model

    input_ids = padded("input_ids", 0)
    lengths = torch.tensor([len(sample["input_ids"]) for sample in samples])
    return {
        "input_ids": input_ids,  # [B, L]
        "attention_mask": torch.arange(input_ids.shape[1]) < lengths[:, None],
        "mm_token_type_ids": padded("mm_token_type_ids", 0),
        "labels": padded("labels", IGNORE),
        "pixel_values": joined("pixel_values"),  # [P, D]
        "image_grid_thw": joined("image_grid_thw"),  # [I, 3]: frames, rows and columns of patches
    }


kit_collate = Collate(
    {
        "input_ids": Pad(),
        "mm_token_type_ids": Pad(),
        "labels": Pad(IGNORE),
        "pixel_values": Maybe(Pack()),
        "image_grid_thw": Maybe(Pack()),
    },
    plain=True,
    masks={"input_ids": "attention_mask"},
)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        text = {
            "vocab_size": WORDS,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]},
            "bos_token_id": None,
            "eos_token_id": None,
        }
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
        config = Qwen2VLConfig(
            text_config=text,
            vision_config=vision,
            vision_start_token_id=START,
            image_token_id=IMAGE,
            vision_end_token_id=END,
        )
        self.qwen = Qwen2VLForConditionalGeneration(config)

    def forward(self, batch: dict[str, Any]) -> Tensor:
        """[B], each sample's loss, summed over its targets."""
        logits, targets = self.qwen(**batch).logits[:, :-1], batch["labels"][:, 1:]
        return F.cross_entropy(logits.mT, targets, reduction="none").sum(1)


def main() -> None:
    model, samples = Model(), make_samples()
    batch = kit_collate(samples)
    print("shapes:", {name: list(field.shape) for name, field in batch.items()})
    print(f"loss {model(batch).sum() / (batch['labels'][:, 1:] != IGNORE).sum():.3f}")


if __name__ == "__main__":
    main()
