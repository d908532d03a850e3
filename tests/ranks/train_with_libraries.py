"""Lightning and Accelerate, with the lines that the docs give. Run by torchrun, or imported."""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, Collate, Pack, Pad, ResumableLoader, to_device

SIZES = [1 + index * 7 % 20 for index in range(53)]
DATASET = [{"x": torch.ones(n, 1), "y": torch.ones(n), "index": i} for i, n in enumerate(SIZES)]


def loader(kind=DataLoader, workers=0, **options):
    sampler = BucketBatchSampler(SIZES, budget=60, **options)
    collate = Collate({"x": Pad(), "y": Pack()})
    return kind(DATASET, batch_sampler=sampler, collate_fn=collate, num_workers=workers)


class Module(lightning.LightningModule):
    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers
        self.layer, self.seen = torch.nn.Linear(1, 1), {"train": {}, "validation": {}}

    def train_dataloader(self):
        share = {"rank": self.global_rank, "world_size": self.trainer.world_size}
        return loader(ResumableLoader, self.workers, **share)

    def val_dataloader(self):
        return loader(shuffle=False, rank=self.global_rank, world_size=self.trainer.world_size)

    def training_step(self, batch, _):
        self.seen["train"].setdefault(self.current_epoch, []).extend(batch["index"].tolist())
        losses = batch["x"].with_data(self.layer(batch["x"].data)).mean()  # one per sample
        return losses.sum() / self.trainer.train_dataloader.batch_sampler.mean_batch_size

    def validation_step(self, batch, _):
        self.seen["validation"].setdefault(self.current_epoch, []).extend(batch["index"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(module, epochs=4, checkpoint=None, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        enable_checkpointing="callbacks" in options,
        **quiet,
        **options,
    )
    trainer.fit(module, ckpt_path=checkpoint)
    return trainer


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    shares = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
    train, validation = loader(**shares), loader(shuffle=False, **shares)
    epochs = [[batch["index"].tolist() for batch in train] for _ in range(2)]
    gathered = []
    for batch in validation:
        batch = to_device(batch, accelerator.device)
        gathered += accelerator.gather_for_metrics(batch["index"].tolist(), use_gather_object=True)
    return {"even": epochs, "gathered": gathered}


def prepared_by_accelerate():
    settings = accelerate.DataLoaderConfiguration(even_batches=False)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
    batches = accelerator.prepare(loader(rank=0, world_size=1))
    return [[batch["index"].tolist() for batch in batches] for _ in range(2)]


if __name__ == "__main__":
    seen = with_accelerate() | {"prepared": prepared_by_accelerate()}
    module = Module()
    fit(module, devices=2, strategy="ddp")
    Path(sys.argv[1], f"{os.environ['RANK']}.json").write_text(json.dumps(seen | module.seen))
