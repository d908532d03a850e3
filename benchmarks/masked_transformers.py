"""A training step of stock Transformers on a random batch, in four ways that give one gradient.

`python -m benchmarks.masked_transformers` needs transformers, and downloads nothing.
"""

import copy
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from collatekit import MicroBatches, Pad, masked

from .masked_speed import medians

BATCH_SIZE, WORDS, PARTS, ROUNDS = 32, 8000, 4, 9
CONFIGS = {
    "BERT, width 768": transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=2),
    "GPT-2, width 768": transformers.GPT2Config(
        vocab_size=WORDS, n_layer=2, bos_token_id=0, eos_token_id=0, use_cache=False
    ),
    "Llama, width 512": transformers.LlamaConfig(
        vocab_size=WORDS,
        num_hidden_layers=2,
        hidden_size=512,
        intermediate_size=1376,
        num_attention_heads=8,
        use_cache=False,
    ),
}


def random_lengths() -> list[int]:
    lengths = np.random.default_rng(0).lognormal(3.5, 0.8, BATCH_SIZE).clip(4, 512)
    return lengths.astype(int).tolist()


def similar_lengths() -> list[int]:
    return np.random.default_rng(0).integers(46, 51, BATCH_SIZE).tolist()


def backward(hidden: Tensor) -> None:
    hidden[..., 0].square().sum().backward()


def with_own_mask(model: Any, samples: list[Tensor]) -> None:
    batch = Pad()(samples)
    hidden = model(batch.data, attention_mask=batch.mask).last_hidden_state
    backward(hidden[..., :1] * batch.mask[..., None])


def with_masked(model: Any, samples: list[Tensor]) -> None:
    backward(masked(model)(Pad()(samples)).last_hidden_state.data)


def in_micro_batches(model: Any, samples: list[Tensor]) -> None:
    for part in MicroBatches(list, len, parts=PARTS)(samples):
        with_own_mask(model, part)


def packed_by_hand(model: Any, samples: list[Tensor]) -> None:
    """One row without padding. `attention_by_sample` keeps the samples apart."""
    lengths = [len(sample) for sample in samples]
    positions = torch.cat([torch.arange(length) for length in lengths])
    output = model(torch.cat(samples)[None], position_ids=positions[None], lengths=lengths)
    backward(output.last_hidden_state)


def attention_by_sample(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    attend = partial(
        F.scaled_dot_product_attention, dropout_p=options["dropout"], is_causal=module.is_causal
    )
    split = [x.split(options["lengths"], 2) for x in (query, key, value)]  # [1, H, L, D] each
    results = [attend(*sample).transpose(1, 2) for sample in zip(*split, strict=True)]
    return torch.cat(results, 1), None  # [1, N, H, D]


def gradient(way: Callable[..., None], model: Any, samples: list[Tensor]) -> Tensor:
    model.zero_grad()
    way(model, samples)
    return model.get_input_embeddings().weight.grad


def step(way: Callable[..., None], model: Any, samples: list[Tensor]) -> None:
    gradient(way, model, samples)
    torch.optim.SGD(model.parameters(), lr=1e-9).step()


def peak_bytes(run: Callable[[], None]) -> int:
    """The most that torch's allocator holds during the call, of what it allocates there."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
    return int(np.cumsum([size for _, size in changes]).max())


def row(name: str, lengths: list[int]) -> str:
    torch.manual_seed(0)
    samples = [torch.randint(1, WORDS, (length,)) for length in lengths]
    model = transformers.AutoModel.from_config(CONFIGS[name]).eval()
    packed = copy.deepcopy(model)
    packed.config._attn_implementation = "by_sample"
    ways = {
        "own mask": (with_own_mask, model),
        "masked": (with_masked, model),
        "micro-batches": (in_micro_batches, model),
        "packed": (packed_by_hand, packed),
    }
    expected = gradient(with_own_mask, model, samples)
    for way, net in ways.values():
        error = (gradient(way, net, samples) - expected).norm() / expected.norm()
        assert error < 1e-4, f"{way.__name__} gives another gradient"

    runs = {key: partial(step, way, net.train(), samples) for key, (way, net) in ways.items()}
    seconds = medians(dict(runs), ROUNDS)
    speeds = [seconds["own mask"] / seconds[key] for key in ("masked", "micro-batches", "packed")]
    memory = {}
    for key in ("masked", "own mask"):
        model.zero_grad()
        memory[key] = peak_bytes(runs[key])
    padding = 1 - sum(lengths) / (len(lengths) * max(lengths))
    cells = [name, f"{padding:.0%}", *(f"{speed:.2f}×" for speed in speeds)]
    return f"| {' | '.join(cells)} | {memory['masked'] / memory['own mask']:.2f}× |"


def main() -> None:
    transformers.AttentionInterface.register("by_sample", attention_by_sample)
    print("| model | padding | `masked` | `MicroBatches` | packed by hand | `masked`'s memory |")
    print("| --- | --- | --- | --- | --- | --- |")
    for lengths in (random_lengths(), similar_lengths()):
        for name in CONFIGS:
            print(row(name, lengths), flush=True)


if __name__ == "__main__":
    main()
