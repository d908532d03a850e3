"""`PackedCollator`: documents in one row, for a causal language model that keeps them apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.errors import CollateError, Place
from .._core.torch_private import unwrapped
from ..batch import to_device
from ..inference.calling import evaluating
from ..rules import Pack

IGNORE = -100
_PACK = Pack(dtype=torch.int64)


class PackedCollator:
    """Join samples {"input_ids": ..., "labels": ...} with no padding, for `model(**batch)`.

    Each document gets the logits and loss that it gets alone. Labels are unshifted, and default to
    the ids. The model is tried on two tiny documents, and refused if it mixes them. It isn't kept.
    """

    def __init__(self, model: Any) -> None:
        model = unwrapped(model)
        if reason := self._why_unfit(model):
            raise CollateError(
                f"PackedCollator can't pack for this {type(model).__name__}: {reason}.\n"
                "Fix: pad instead, with Collate({'input_ids': Pad(), 'labels': Pad(-100)}, "
                "plain=True, masks={'input_ids': 'attention_mask'}). TokenBudget keeps that small."
            )

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        for position, sample in enumerate(samples):
            _check(sample, position)
        ids = _PACK.collate([sample["input_ids"] for sample in samples], Place(("input_ids",)))
        labels = _PACK.collate([_labels(sample) for sample in samples], Place(("labels",)))
        positions = ids.positions
        return {
            "input_ids": ids.values[None],
            # transformers takes each 0 for a new document, but only with no mask and no cache.
            "position_ids": positions[None],
            "use_cache": torch.tensor(False),  # a tensor, since loops call .to() on every field
            # A first token could only be predicted from the document before it.
            "labels": labels.values.masked_fill(positions == 0, IGNORE)[None],
        }

    def _why_unfit(self, model: Any) -> str:
        if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
            return "it is no causal language model of transformers'"
        if getattr(model, "_is_stateful", False):  # even where a weight of zero hides that so far
            return "its recurrent state would cross from one document into the next"
        first, second = {"input_ids": [5, 6, 7, 8, 9]}, {"input_ids": [4, 3, 6]}
        embedding, embedded = model.get_input_embeddings(), list[Tensor]()

        def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[-1].clone()

        def logits(batch: dict[str, Tensor]) -> Tensor:
            batch.pop("labels", None)
            return model(**to_device(batch, embedding.weight.device))[0]

        with evaluating(model), torch.inference_mode(False), torch.enable_grad():
            with embedding.register_forward_hook(watch):
                packed = logits(self([first, second]))
            # A gradient is exactly 0 where nothing leaks, in any precision.
            [reach] = torch.autograd.grad(packed[0, -3:].float().square().sum(), embedded[0])
            alone = logits({"input_ids": torch.tensor([second["input_ids"]])})[0]
        if reach[0, :-3].any():
            return "its convolutions, state or attention cross from one document into the next"
        tolerance = max(torch.finfo(embedding.weight.dtype).eps ** 0.5, 1e-2)  # TF32 rounds too
        if (packed[0, -3:] - alone).float().norm() > tolerance * alone.float().norm():
            return "it doesn't count each document's positions from 0"
        return ""


def _labels(sample: Mapping[str, Any]) -> Any:
    return sample["input_ids"] if sample.get("labels") is None else sample["labels"]


def _check(sample: Mapping[str, Any], position: int) -> None:
    def error(field: str, evidence: str, fix: str) -> CollateError:
        return Place((field,)).error(f"sample {position} {evidence}.", fix)

    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise error("input_ids", "has no such key", "tokenize the samples first.")
    if getattr(sample["input_ids"], "ndim", 1) != 1:
        shape = list(sample["input_ids"].shape)
        raise error("input_ids", f"is {shape}", "tokenize without return_tensors.")
    length, labels = len(sample["input_ids"]), _labels(sample)
    if not hasattr(labels, "__len__") or len(labels) != length:
        fix = f"give one label per id, unshifted, and {IGNORE} where there is nothing to learn."
        raise error("labels", f"doesn't have a label for each of its {length} ids", fix)
    if not all(sample.get("attention_mask", ())):
        raise error("attention_mask", "is padded already", "tokenize without padding.")
    for name in sample.keys() - {"attention_mask"}:
        if str(name).endswith(("_mask", "_masks")) and not all(sample[name]):
            fix = f"write {IGNORE} into its labels where there is nothing to learn, and remove it."
            raise error(name, "has a mask that would be ignored", fix)
