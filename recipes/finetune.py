"""Fine-tune distilgpt2 on prompts and answers: padded, masked, under a token budget, and packed.

The loss is on the answers alone. It needs transformers, and downloads the model.
`python -m recipes.finetune NAME` takes another one.
"""

import copy
import random
import sys
import time
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from collatekit import BucketBatchSampler, Collate, PackBatchSampler, Pad, masked, to_device
from collatekit.hf import PackedCollator

IGNORE, BATCH_SIZE, BUDGET = -100, 8, 256
WORDS = ["red", "blue", "green", "cat", "dog", "fish", "tea", "rice", "salt", "rain", "sun", "snow"]


def make_pairs(count: int, seed: int) -> list[tuple[str, str]]:
    """Synthetic prompts and answers. Most are short, and a few are long."""
    rng, pairs = random.Random(seed), []
    for _ in range(count):
        words = rng.choices(WORDS, k=min(1 + int(rng.lognormvariate(2.5, 0.8)), 100))
        pairs.append((f"List: {' '.join(words)}\nFirst three:", " " + ", ".join(words[:3])))
    return pairs


def encode(pairs: list[tuple[str, str]], tokenizer: Any) -> list[dict[str, list[int]]]:
    samples = []
    for prompt, answer in pairs:
        asked = tokenizer.encode(prompt)
        answered = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        # One label per id, unshifted: the model shifts them itself.
        samples.append({"input_ids": asked + answered, "labels": [IGNORE] * len(asked) + answered})
    return samples


def make_loaders(samples: Any, model: Any) -> dict[str, DataLoader[Any]]:
    lengths = [len(sample["input_ids"]) for sample in samples]
    rules = {"input_ids": Pad(), "labels": Pad(IGNORE)}  # no token looks ahead, so any id can pad
    pad = Collate(rules, plain=True, masks={"input_ids": "attention_mask"})
    buckets = BucketBatchSampler(lengths, budget=BUDGET)
    rows = PackBatchSampler(lengths, budget=BUDGET)
    order = torch.randperm(len(samples)).tolist()  # shuffled once, so that two ways can share it
    padded = DataLoader(samples, BATCH_SIZE, sampler=order, collate_fn=pad)
    return {
        "padded": padded,
        "masked": padded,
        "token budget": DataLoader(samples, batch_sampler=buckets, collate_fn=pad),
        "packed": DataLoader(samples, batch_sampler=rows, collate_fn=PackedCollator(model)),
    }


def targets_in(batch: dict[str, Tensor]) -> int:
    return int((batch["labels"][:, 1:] != IGNORE).sum())


@torch.no_grad()
def mean_loss(model: Any, loader: DataLoader[Any]) -> float:
    """Per answer token. A batch's loss is a mean, so it is weighted by its number of targets."""
    model.eval()
    total = count = 0.0
    for batch in loader:
        total += model(**to_device(batch, model.device)).loss.item() * targets_in(batch)
        count += targets_in(batch)
    return total / count


def train_epoch(model: Any, batches: list[dict[str, Tensor]]) -> None:
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    mean_targets = sum(map(targets_in, batches)) / len(batches)
    for batch in batches:
        # The loss is a mean. Unweighted, an answer with few batch mates would count for more.
        loss = model(**to_device(batch, model.device)).loss
        (loss * targets_in(batch) / mean_targets).backward()
        optimizer.step()
        optimizer.zero_grad()


def compare(pretrained: Any, train: list[Any], held_out: list[Any]) -> None:
    tokens = sum(len(sample["input_ids"]) for sample in train)
    tests = make_loaders(held_out, pretrained)
    print(f"{'':12}  held-out loss  steps  padding  tokens/s  loss after")
    for way, loader in make_loaders(train, pretrained).items():
        model, batches = copy.deepcopy(pretrained), list(loader)
        if way == "masked":  # the same random batches, whose padding it doesn't compute
            model = masked(model, masks={"input_ids": "attention_mask", "labels": "attention_mask"})
        padding = 1 - tokens / sum(batch["input_ids"].numel() for batch in batches)
        before, started = mean_loss(model, tests[way]), time.perf_counter()
        train_epoch(model, batches)
        speed, after = tokens / (time.perf_counter() - started), mean_loss(model, tests[way])
        print(f"{way:12}{before:15.4f}{len(batches):7}{padding:9.0%}{speed:10.0f}{after:12.2f}")


def main(name: str = "distilbert/distilgpt2") -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    compare(model, encode(make_pairs(96, 0), tokenizer), encode(make_pairs(16, 1), tokenizer))


if __name__ == "__main__":
    main(*sys.argv[1:2])
