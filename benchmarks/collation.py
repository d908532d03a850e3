"""`Collate` beside plain torch and the libraries that people use for the same job."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from collatekit import Collate, Pad

from .race import Row, Work, race, read, speedup

Samples = list[dict[str, Any]]

IMAGE_BATCHES = 8


def token_work(collate: Callable[[Samples], Any], count: int, tensors: bool) -> Work:
    rng = random.Random(0)
    lists = [[rng.randint(1, 30_000) for _ in range(rng.randint(5, 60))] for _ in range(count)]
    samples = [
        {"input_ids": torch.tensor(ids) if tensors else ids, "label": len(ids) % 2} for ids in lists
    ]
    return Work(lambda _: read(*collate(samples)), repeats=30, outputs=list)


def our_tokens(count: int, tensors: bool) -> Work:
    collate = Collate({"input_ids": Pad()})

    def run(samples: Samples) -> Any:
        batch = collate(samples)
        return batch["input_ids"].data, batch["input_ids"].mask, batch["label"]

    return token_work(run, count, tensors)


def torch_tokens(count: int, tensors: bool) -> Work:
    def run(samples: Samples) -> Any:
        rows = [s["input_ids"] if tensors else torch.tensor(s["input_ids"]) for s in samples]
        padded, lengths = pad_sequence(rows, batch_first=True), torch.tensor([len(r) for r in rows])
        mask = torch.arange(padded.shape[1]) < lengths[:, None]
        return padded, mask, torch.tensor([sample["label"] for sample in samples])

    return token_work(run, count, tensors)


def transformers_tokens(count: int) -> Work:
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collate = transformers.DataCollatorWithPadding(tokenizer)

    def run(samples: Samples) -> Any:
        batch = collate(samples)
        return batch["input_ids"], batch["attention_mask"], batch["labels"]

    return token_work(run, count, tensors=False)


def tensordict_tokens(count: int) -> Work:
    import tensordict

    converted: list[Any] = []

    def run(samples: Samples) -> Any:
        if not converted:  # on the first call, which isn't timed: its dataset would hold these
            converted.extend(tensordict.TensorDict({"ids": s["input_ids"]}) for s in samples)
        batch = tensordict.pad_sequence(converted, return_mask=True)
        return batch["ids"], batch["masks", "ids"], torch.tensor([s["label"] for s in samples])

    return token_work(run, count, tensors=True)


def image_work(collate: Callable[[Samples], torch.Tensor]) -> Work:
    """Batches of several shapes, each alive until the next is there, as in a training loop.

    One batch over and over would get the same block of memory back every time.
    """
    torch.manual_seed(0)
    sides = torch.randint(16, 65, (IMAGE_BATCHES, 16, 2)).tolist()
    batches = [[torch.rand(128, *size) for size in sizes] for sizes in sides]

    def run(fresh: list[Samples]) -> Any:
        while fresh:
            batch = read(collate(fresh.pop()))
        return batch

    def prepare() -> list[Samples]:  # new dicts, because MONAI overwrites them
        return [[{"x": image} for image in images] for images in batches]

    return Work(run, prepare, share=IMAGE_BATCHES, outputs=list)


def our_images() -> Work:
    collate = Collate({"x": Pad(dims=(-2, -1))})
    return image_work(lambda samples: collate(samples)["x"].data)


def loop_images() -> Work:
    def run(samples: Samples) -> torch.Tensor:
        images = [sample["x"] for sample in samples]
        height, width = (max(image.shape[dim] for image in images) for dim in (1, 2))
        padded = torch.zeros(len(images), 128, height, width)
        for slot, image in zip(padded, images, strict=True):
            slot[:, : image.shape[1], : image.shape[2]] = image
        return padded

    return image_work(run)


def monai_images() -> Work:
    from monai.data import pad_list_data_collate

    return image_work(
        lambda s: pad_list_data_collate(s, method="end")["x"].as_subclass(torch.Tensor)
    )


def rows() -> Iterator[Row]:
    work, peer = "256 samples of 5 to 60 tokens", "`pad_sequence` and a mask"
    contenders: list[Any] = [partial(make, 256, True) for make in (our_tokens, torch_tokens)]
    ours, plain, tensordict = race([*contenders, partial(tensordict_tokens, 256)], turns=15)
    yield speedup(work, peer, ours, plain)
    yield speedup(work, "tensordict's `pad_sequence`", ours, tensordict)

    ours, plain = race([partial(make, 32, True) for make in (our_tokens, torch_tokens)], turns=15)
    yield speedup("32 such samples", peer, ours, plain)

    work = "256 such samples, as Python lists"
    contenders = [partial(make, 256, False) for make in (our_tokens, torch_tokens)]
    ours, plain, transformers = race([*contenders, partial(transformers_tokens, 256)], turns=15)
    yield speedup(work, f"`torch.tensor`, {peer}", ours, plain)
    yield speedup(work, "transformers' `DataCollatorWithPadding`", ours, transformers)

    work = "16 images of 128 channels, sides 16 to 64"
    ours, loop, monai = race([our_images, loop_images, monai_images], turns=41)
    yield speedup(work, "a zeros-and-copy loop", ours, loop)
    yield speedup(work, "MONAI's `pad_list_data_collate`", ours, monai)
