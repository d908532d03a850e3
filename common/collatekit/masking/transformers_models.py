"""What the wrapper has to know about transformers' models, which it learns without an import."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .._core.ignoring import IGNORE
from .._core.nested import leaves, mapped
from .._core.records import is_from
from ..containers import Padded
from .attributes import CONSTANT
from .table import Call, Func, UnsupportedOperation

# Trainer gives these each batch, but they only count its positions.
COUNTING_METHODS = "floating_point_ops", "estimate_tokens"

_ONE_PROMPT_AT_A_TIME = (
    "Fix: call the model itself on each prompt, as in [model.generate(ids[mask.bool()][None], "
    "**options) for ids, mask in zip(input_ids, attention_mask)]."
)


def is_generate(model: nn.Module, name: str) -> bool:
    return name == "generate" and hasattr(model, "generation_config")


def with_named_prompt(model: Any, call: Call) -> Call:
    """`generate` calls its first argument `inputs`, where `masks=` has forward's name for it."""
    args, kwargs = call
    if len(args) > 1:
        raise UnsupportedOperation(
            "generate got several arguments by position.\nFix: give all but the prompts by name."
        )
    kwargs = dict(kwargs)
    prompts = args[0] if args else kwargs.pop("inputs", None)
    if prompts is not None:
        kwargs[model.main_input_name] = prompts
    return (), kwargs


def generate_alone(model: Any, generate: Func, kwargs: dict[str, Any], is_plain: bool) -> Any:
    """Its loop keeps a cache and branches on each length, so each prompt gets a call of its own."""
    count = next(len(x) for x in leaves(kwargs) if type(x) is Padded)
    _check_nothing_is_shared(kwargs, count)
    outputs = []  # for each prompt, [sequences, tokens]
    for index in range(count):
        output = generate(**mapped(kwargs, partial(_row, index=index)))
        if not isinstance(output, Tensor):
            raise UnsupportedOperation(
                f"generate gives a {type(output).__name__}, and only token ids can be joined.\n"
                + _ONE_PROMPT_AT_A_TIME
            )
        outputs.append(output)

    pad_id = _pad_id(model, kwargs)
    prompts = kwargs.get("input_ids")
    if is_plain and type(prompts) is Padded and not model.config.is_encoder_decoder:
        return _after_the_prompts(prompts, outputs, pad_id)
    sequences = [sequence for output in outputs for sequence in output]
    data = pad_sequence(sequences, batch_first=True, padding_value=pad_id)
    return data if is_plain else Padded.from_lengths(data, list(map(len, sequences)))


def _check_nothing_is_shared(kwargs: dict[str, Any], count: int) -> None:
    """A cache, a streamer or a callback is made for the whole batch."""
    for name, value in kwargs.items():
        for x in leaves(value):
            if isinstance(x, Tensor | Padded):
                is_shared = isinstance(x, Tensor) and x.shape[:1] not in [(), (count,)]
            else:
                is_shared = not isinstance(x, CONSTANT) and not _is_a_setting(x)
            if is_shared and count > 1:
                raise UnsupportedOperation(
                    f"generate runs one prompt at a time, and can't divide {name}= among them.\n"
                    + _ONE_PROMPT_AT_A_TIME
                )


def _is_a_setting(value: Any) -> bool:
    kinds = [
        ("transformers.generation.configuration_utils", "GenerationConfig"),
        ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ]
    return any(is_from(type(value), *kind) for kind in kinds)


def _row(value: Any, index: int) -> Any:
    if type(value) is Padded:
        return value.unbind()[index][None]
    return value[index : index + 1] if isinstance(value, Tensor) and value.dim() else value


def _pad_id(model: Any, kwargs: dict[str, Any]) -> int:
    """The id that `generate` itself puts after a sequence that has ended."""
    configs = kwargs.get("generation_config"), model.generation_config
    for name in ("pad_token_id", "eos_token_id"):
        for ids in (kwargs.get(name), *(getattr(config, name, None) for config in configs)):
            if ids is not None:
                return int(torch.as_tensor(ids).flatten()[0])
    return 0


def _after_the_prompts(prompts: Padded, outputs: list[Tensor], pad_id: int) -> Tensor:
    """As `generate` lays them out: each row is a padded prompt, and then its new tokens."""
    rows = []
    for prompt, length, output in zip(prompts.data, prompts.lengths.tolist(), outputs, strict=True):
        rows += [torch.cat([prompt.to(sequence), sequence[length:]]) for sequence in output]
    return pad_sequence(rows, batch_first=True, padding_value=pad_id)


def check_label_count(model: Any, kwargs: dict[str, Any]) -> None:
    """Trainer counts the labels before the wrapper sees them, and divides the loss by that."""
    labels = kwargs.get("labels")
    if kwargs.get("num_items_in_batch") is None or type(labels) is not Padded:
        return
    if ((labels.data != IGNORE) & ~labels.broadcast_mask).any():
        raise UnsupportedOperation(
            f"num_items_in_batch counts the padding of the labels, which isn't {IGNORE}.\n"
            f"Fix: pad the labels with {IGNORE}."
        )
    is_causal = hasattr(model, "generation_config") and not model.config.is_encoder_decoder
    if is_causal and labels.side == "left":
        padded_rows = [row for row in labels.unbind() if len(row) < labels.data.shape[1]]
        if any(row[0] != IGNORE for row in padded_rows):
            raise UnsupportedOperation(
                "num_items_in_batch counts each first label that follows padding, though nothing "
                'predicts it.\nFix: train with tokenizer.padding_side = "right".'
            )


def check_answer_positions(call: Call) -> None:
    """They count from the start of the padded row, and the model gets each text without padding."""
    is_left = any(type(x) is Padded and x.side == "left" for x in leaves(call))
    if is_left and call[1].get("start_positions") is not None:
        raise UnsupportedOperation(
            "start_positions and end_positions count the padding on the left.\n"
            'Fix: tokenize with tokenizer.padding_side = "right".'
        )
