"""Training in batches of similar size, beside random padded batches and batch size 1."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler
from image_variable_size import fixed as image_example
from image_variable_size import strategies as image_strategies
from image_variable_size.data import ImageDataset
from image_variable_size.data import readers as image_readers
from image_variable_size.model import GRID, MaskedConvNet, plain_block
from seq2seq_translation import fixed as translation_example
from seq2seq_translation.data import TranslationDataset
from seq2seq_translation.data import readers as pair_readers
from seq2seq_translation.data.vocab import FIRST_WORD, Vocabulary
from seq2seq_translation.model import Translator
from seq2seq_translation.strategies import pad_with_collatekit

from .race import Row, Work, race, speedup

BATCH_SIZE = 32


class UnmaskedConvNet(MaskedConvNet):
    """The same layers in plain torch, which read the padding and pay nothing for masks."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels, classes)
        blocks = plain_block(channels, 32, stride=2), plain_block(32, 32), plain_block(32, 48)
        self.trunk = nn.Sequential(nn.GroupNorm(1, channels), *blocks)
        del self.standardise, self.blocks

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        x = self.trunk(images)
        layout = self.layout(F.adaptive_avg_pool2d(x, GRID))
        peaks = [part.flatten(2).max(2).values for part in (x, layout)]
        return self.head(torch.cat([images.mean((2, 3)).asinh(), *peaks], dim=1))


def signs(folder: Path) -> ImageDataset:
    images = image_readers.read_images(folder / "train", image_readers.ReaderArgs())["train"]
    return ImageDataset(images, sorted({image.label for image in images}))


def sentences(data: Path) -> TranslationDataset:
    pairs = pair_readers.read_file(data / "hinglish_top" / "train.tsv", pair_readers.ReaderArgs())
    return TranslationDataset.from_pairs(pairs, Vocabulary.from_pairs(pairs))


def sampler_for(sizes: Sequence[Any], bucketed: bool, **options: Any) -> BucketBatchSampler:
    return BucketBatchSampler(sizes if bucketed else [1] * len(sizes), **options)


def epoch(
    model: nn.Module, loader: DataLoader[Any], loss: Callable[[Any], Any], parts: int
) -> Work:
    """Loading included. Random batches are all alike, so one part in `parts` stands for them."""
    optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), len(loader) // parts

    def run(_: None) -> None:
        for batch in islice(loader, steps):
            total, count = loss(batch)
            optimizer.zero_grad()
            (total / count).backward()
            optimizer.step()

    return Work(run, share=steps / len(loader))


def image_epoch(folder: Path, bucketed: bool) -> Work:
    dataset, collate = signs(folder), image_strategies.pad_with_collatekit
    model = (MaskedConvNet if bucketed else UnmaskedConvNet)(3, max(dataset.labels) + 1)
    sampler = sampler_for(dataset.sizes, bucketed, batch_size=BATCH_SIZE)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    return epoch(model, loader, partial(image_example.loss, model), parts=1 if bucketed else 4)


def translator_epoch(data: Path, bucketed: bool, batch_size: int) -> Work:
    dataset = sentences(data)
    model = Translator(len(dataset.vocabulary), FIRST_WORD)
    sampler = sampler_for(dataset.sizes, bucketed, batch_size=batch_size, cost=sum)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=pad_with_collatekit)
    return epoch(
        model, loader, partial(translation_example.loss, model), 1 if batch_size > 1 else 10
    )


def padding_row(name: str, sizes: Sequence[Any], cost: Any) -> Row:
    array, shares = np.array(sizes), []
    for bucketed in (True, False):
        sampler = sampler_for(sizes, bucketed, batch_size=BATCH_SIZE, cost=cost)
        padded = sum(len(batch) * cost(array[batch].max(0)) for _ in range(5) for batch in sampler)
        shares.append(1 - 5 * sum(map(cost, sizes)) / padded)
    value = f"**{shares[0]:.1%}** against {shares[1]:.1%}"
    return Row(f"padding left in {name}, batch {BATCH_SIZE}", "random batches", value)


def rows(data: Path, signs_folder: Path) -> Iterator[Row]:
    yield padding_row("the GTSRB subset", signs(signs_folder).sizes, math.prod)
    yield padding_row("Hinglish-TOP", sentences(data).sizes, sum)

    threads = torch.get_num_threads()
    ours, naive = race([partial(image_epoch, signs_folder, b) for b in (True, False)], 5, threads)
    work = "a training epoch on the GTSRB subset, bucketed and masked"
    yield speedup(work, "random batches, zero-padded, with no masks", ours, naive)

    ways = [(True, BATCH_SIZE), (False, 1)]
    ours, alone = race([partial(translator_epoch, data, *way) for way in ways], 3, threads)
    yield speedup("a training epoch of the translator, bucketed", "batch size 1", ours, alone)
