"""Try a model on two tiny documents in one row, to see whether it keeps them apart."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._core.restoring import evaluating
from ..batch import to_device
from .models import is_causal_lm, transformers_model_in

FIRST, SECOND = [5, 6, 7, 8, 9], [4, 3, 6]


def why_unfit(model: Any, pack: Callable[[list[Any]], dict[str, Tensor]]) -> str:
    """The reason why documents can't share a row in this model, or "" if they can."""
    if not is_causal_lm(model):
        return "it is no causal language model of transformers'"
    adapters = getattr(model, "peft_config", {}).values()
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        # The trial's documents don't hold those tokens, so it wouldn't see this.
        return "its activated LoRA looks for its invocation tokens in the whole row"
    inner = transformers_model_in(model)
    with torch.inference_mode(False), torch.device("cpu"):
        row = pack([{"input_ids": FIRST}, {"input_ids": SECOND}])
        del row["labels"]
        if _has_whole_weights(inner):
            with suppress(Exception):  # as from FlashAttention, while the model is on the CPU
                return _trial(model, row)
        try:
            return _trial(_with_random_weights(inner), row)
        except Exception as error:
            return f"a trial on two packed documents raises {error!r}"


def _trial(model: Any, row: dict[str, Tensor]) -> str:
    embedding, embedded = model.get_input_embeddings(), list[Tensor]()

    def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    def logits_of_second(batch: dict[str, Any]) -> Tensor:
        output = model(**to_device(batch, embedding.weight.device), return_dict=True)
        return output.logits[0, -len(SECOND) :].float()

    with evaluating(model):
        alone = logits_of_second({"input_ids": torch.tensor([SECOND]), "use_cache": False})
        with torch.enable_grad(), embedding.register_forward_hook(watch):
            packed = logits_of_second(row)
            # A gradient is exactly 0 where nothing leaks, in any precision. That of a few
            # logits is small enough for float16.
            [reach] = torch.autograd.grad(packed.amax(1).sum(), embedded[0])
    if not (reach.isfinite().all() and reach.any()):
        raise FloatingPointError("the gradient is zero or not finite")
    if reach.flatten(0, 1)[: len(FIRST)].any():
        return "its convolutions, state or attention cross from one document into the next"
    tolerance = max(torch.finfo(embedding.weight.dtype).eps ** 0.5, 1e-2)  # TF32 rounds too
    if (packed - alone).norm() > tolerance * alone.norm():
        return "it doesn't count each document's positions from 0"
    return ""


def _has_whole_weights(model: Any) -> bool:
    """Not if they are yet to be loaded, or sharded: as DTensors, emptied, or flattened."""
    for weight in model.parameters():
        if weight.is_meta or type(weight.data) is not Tensor or not weight.numel():
            return False
    return model.get_input_embeddings().weight.dim() == 2


def _with_random_weights(model: Any) -> Any:
    """The same architecture on the CPU. Its matrices overlap, so it takes the memory of one."""
    config = copy.deepcopy(model.config)
    if config._attn_implementation != "sdpa":  # the others need a GPU
        config._attn_implementation = "eager"
    config._experts_implementation = "eager"

    def without_memory(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or weight.dim() < 2:
            return weight
        return nn.Parameter(weight.to("meta"), requires_grad=False)

    # Only the matrices go to the meta device. A norm's gain and RoPE's buffers need their values.
    with register_module_parameter_registration_hook(without_memory), torch.random.fork_rng([]):
        twin = type(model)(config).float()

    weights = dict(twin.named_parameters(remove_duplicate=False))
    largest = max(weight.shape[-2:].numel() for weight in weights.values())
    width = twin.get_input_embeddings().weight.shape[1]
    pool = torch.empty(largest + len(weights), dtype=torch.float32)
    pool.normal_(std=width**-0.5, generator=torch.Generator().manual_seed(0))
    for start, (name, weight) in enumerate(weights.items()):
        matrix = weight.shape[-2:]
        values = pool[start : start + matrix.numel()].view(matrix).expand(weight.shape)
        if not weight.is_meta:
            values = weight.detach() + values / 10  # a gate that starts at zero would hide a leak
        owner, _, field = name.rpartition(".")
        setattr(twin.get_submodule(owner), field, nn.Parameter(values, requires_grad=False))
    return twin
