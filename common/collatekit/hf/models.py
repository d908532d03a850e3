"""What a transformers model's class and config say about it."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._core.records import is_from

IGNORE = -100
_OUTPUTS_PER_IMAGE = "image_outputs", "image_hidden_states", "video_outputs", "audio_outputs"


def transformers_model_in(model: nn.Module) -> Any:
    """The model inside wrappers such as peft's, or None if there is none."""
    for module in model.modules():
        if is_from(type(module), "transformers.modeling_utils", "PreTrainedModel"):
            return module
    return None


def is_causal_lm(model: nn.Module) -> bool:
    inner = transformers_model_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def count_targets(model: nn.Module, batch: Mapping[str, Any]) -> int:
    """How many terms the batch's mean loss has: its labels, or its samples if it has none."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor):
        return next(len(x) for x in batch.values() if isinstance(x, Tensor) and x.dim())
    if labels.dim() > 1 and skips_first_label(model):
        labels = labels[..., 1:]
    return int((labels != IGNORE).sum())


def skips_first_label(model: nn.Module) -> bool:
    """Nothing predicts a causal model's first token, unless peft puts learnt tokens before it."""
    config = getattr(model, "active_peft_config", None)
    is_learnt_cache = getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE")
    has_learnt_tokens = getattr(config, "is_prompt_learning", False) and not is_learnt_cache
    return is_causal_lm(model) and not has_learnt_tokens


def outputs_to_ignore(model: nn.Module) -> list[str]:
    """A language model's cache, and what only a batch with images has. They are no predictions."""
    config = transformers_model_in(model).config
    cache = getattr(config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
    return [*cache, *_OUTPUTS_PER_IMAGE, "rope_deltas"]


# These limits lie at thousands of tokens, where a trial would cost too much.


def longest_packed_document(config: Any) -> float:
    """Past this length, RoPE changes its frequencies for all documents of the row."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [settings for settings in rope.values() if isinstance(settings, Mapping)]
    limits = [math.inf]
    for settings in by_layer_type or [rope]:
        if "dynamic" in settings.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
        elif settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
    return min(limits)


def longest_packed_row(config: Any) -> float:
    """Past this length, temperature tuning starts. It counts along the row, not the document."""
    config = config.get_text_config()
    return config.floor_scale - 1 if getattr(config, "attn_temperature_tuning", False) else math.inf
