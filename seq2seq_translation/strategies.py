"""The other ways to batch, and their flags. Each makes batches with the keys of collate.py's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader

import examplekit as kit
from collatekit import Collate, MicroBatches, Pad, Padded
from examplekit.loop import View

from .collate import Collater
from .data import DataArgs, TranslationDataset
from .model import PAD

Samples = list[dict[str, Tensor]]


def squeeze_and_pad(rows: list[Tensor]) -> Padded:
    return Pad(value=PAD)([row.squeeze(0) for row in rows])  # [1, L] -> [L] -> [B, L]


def pad_with_collatekit(samples: Samples) -> dict[str, Tensor]:
    """--collatekit: the batch that collate.py makes."""
    batch = {}
    for key, ids in Collate({"input": squeeze_and_pad, "output": squeeze_and_pad})(samples).items():
        batch[key], batch[f"{key}_lengths"] = ids.data.T, ids.lengths  # [L, B] and [B]
    return batch


def lengths_of(sample: dict[str, Tensor]) -> tuple[int, int]:
    return sample["input"].numel(), sample["output"].numel()


def in_parts(samples: Samples, collate: Callable[[Samples], Any], budget: int) -> kit.Parts:
    """--strategy micro-batch: parts of similar length, whose gradients add up to the batch's."""
    # Any number of parts will do under torchrun: the gradients are exchanged once a step.
    split = MicroBatches(collate, lengths_of, budget=budget, cost=sum, parts="any")
    return kit.Parts(split(samples))


@dataclass
class StrategyArgs(DataArgs):
    strategy: Literal["pad", "micro-batch"] = "pad"
    """Batches of similar length, or random ones that each run in parts of similar length."""
    part_budget: int | None = None
    """Padded positions in a micro-batch. Default: the real ones of an average batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        kit.require_at_least(self, part_budget=1)
        if self.strategy == "micro-batch":
            if self.budget:
                raise kit.UserError("--strategy micro-batch takes --batch-size and --part-budget.")
            self.no_bucket = True
        elif self.part_budget:
            raise kit.UserError("--part-budget needs --strategy micro-batch.")


def is_asked_for(args: StrategyArgs) -> bool:
    """Whether the flags ask for other batches than those that fixed.py makes."""
    return args.strategy != "pad" or args.no_bucket or args.collatekit


def make_loader(dataset: TranslationDataset, args: StrategyArgs, training: bool) -> DataLoader[Any]:
    collate: Callable[[Samples], Any] = pad_with_collatekit if args.collatekit else Collater(PAD)
    if args.strategy == "micro-batch" and training:
        collate = partial(in_parts, collate=collate, budget=part_budget(dataset, args))
    return DataLoader(
        dataset,
        batch_sampler=kit.batch_sampler(args, dataset.sizes, training, cost=sum),
        collate_fn=collate,
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def part_budget(dataset: TranslationDataset, args: StrategyArgs) -> int:
    tokens = [source + target for source, target in dataset.sizes]
    longest = max(tokens)
    if args.part_budget is None:
        return max(longest, (args.batch_size or 1) * sum(tokens) // len(tokens))
    if args.part_budget < longest:
        raise kit.UserError(f"The longest pair has {longest} tokens. Raise --part-budget to that.")
    return args.part_budget


def view(batch: dict[str, Tensor]) -> View:
    """Any strategy's batch, for the share of padding and for batch.png."""
    return {
        "source ids": Padded(batch["input"].T, batch["input_lengths"][:, None]),
        "target ids": Padded(batch["output"].T, batch["output_lengths"][:, None]),
    }
