"""The outcome of a check, and the fix that suits its cause."""

import math
from dataclasses import dataclass

from torch import nn

from .compare import Comparison


@dataclass(frozen=True, repr=False)
class InvarianceReport:
    """What `check_invariance` found. Write `assert report.ok, report` in a test.

    Attributes:
        ok: True only if something was checked and nothing differed. `bool(report)` is the same.
        error: The largest difference in outputs or gradients, relative to their size.
        layer: The name of the first module in which padding reaches a real position that the
            output uses. It is "" for the model's own forward, and None if there is no leak.
        checked: False if the samples need no padding, if the model gives two results for one
            batch, if the output has no part for each sample, or if a result is NaN even alone.
        message: The report in words, which is what printing it shows.
        unseen: What a check that passed could not compare, such as a key-value cache.
    """

    ok: bool
    error: float
    layer: str | None
    checked: bool
    message: str
    unseen: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


RANDOM = (
    "the same batch gives different results twice, even without dropout. Switch off the randomness "
    "or the state in the model or the collate function."
)
_CROSSES = (
    "The scalar crosses the batch: it is no sum or weighted mean of what the samples give alone. "
    "Cox and contrastive losses do that by design. Have forward return what goes into the loss, "
    "such as logits or embeddings, or each term of a total by itself."
)
_LABELS = (
    "the loss counts the padded labels. Pad them with -100, as Pad(-100) does, or leave them out "
    "with ignore_index or the mask, and divide by the number of real ones."
)
_DOCUMENTS = (
    "keep the packed samples apart at their document boundaries. Attention needs a block-diagonal "
    "mask, batch_index[:, None] == batch_index, and positions that restart (Packed.positions). A "
    "convolution or a recurrent state crosses any mask, and must run on each document by itself."
)
_MATES = (
    "a step there runs along the batch dim, or mixes up its rows. RNNs, MultiheadAttention and "
    "Transformer layers are time-major unless batch_first=True. Also check each dim=, any view "
    "that should be a transpose, and that a sort is undone."
)
_TRANSFORMERS = (
    "pass attention_mask, with 1 on real tokens, and use it in any pooling of your own. With left "
    "padding, also pass position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)."
)
_RECURRENT = (
    "run it on pack_padded_sequence(x, lengths, enforce_sorted=False), and take the last state "
    "from what it returns."
)
_ATTENTION = (
    "mask the padded keys. MultiheadAttention wants key_padding_mask=~mask, and Transformer layers "
    "src_key_padding_mask=~mask (True = ignore); "
    "scaled_dot_product_attention wants True = attend."
)
_BY_CLASS_NAME = {
    "conv": "zero the padding before every convolution, or wrap the net in collatekit.masked().",
    "norm": "take the statistics from real positions only, or wrap the model in masked().",
    "pool": "divide by the real size in a mean, and fill the padding with -inf before a max.",
    "attention": _ATTENTION,
    "transformer": _ATTENTION,
    "embeddingbag": "pass offsets, or give the padding a weight of 0.",
    "embedding": "count positions from the mask, (mask.cumsum(1) - 1).clamp(min=0), or use "
    "Packed.positions.",
    "loss": _LABELS,
}
_GENERAL = (
    "look there for a step that runs along the padded dim. A mean must divide by the real length, "
    "and the last step is x[torch.arange(B), lengths - 1], not x[:, -1]. For attention, "
    + _ATTENTION
)


def unchecked(reason: str, error: float = 0.0) -> InvarianceReport:
    return InvarianceReport(False, error, None, False, f"Nothing was checked: {reason}")


def success(done: list[Comparison], samples: int, unseen: list[str]) -> InvarianceReport:
    error = max(result.error for result in done)
    ways = ", ".join(dict.fromkeys(result.way for result in done if result.compared))
    unseen = list(dict.fromkeys(unseen))
    message = (
        f"Batch invariant: the results of {samples} samples are no different {ways} (largest "
        f"relative difference {error:.1e})."
    )
    message += f"\nNot checked: {'; '.join(unseen)}." * bool(unseen)
    return InvarianceReport(True, error, None, True, message, tuple(unseen))


def failure(model: nn.Module, result: Comparison, cause: str) -> InvarianceReport:
    nan = (
        f"{result.nan_alone} holds NaN or nothing finite, even for a sample alone. Look for an "
        "empty sample, one with no targets, a mask the wrong way round, or a division by zero."
    )
    if result.nan_alone and (result.crosses or result.output_error < math.inf):
        return unchecked(f"the {nan}", math.inf)
    module = model.get_submodule(result.layer or "")
    place = f'"{result.layer}"' if result.layer else "the model's own forward"
    differ = [f"outputs differ by {result.output_error:.1e}"]
    differ += [f"gradients by {result.gradient_error:.1e}"] * (result.gradient_error > 0)
    lines = [
        "Not batch invariant: a sample's result is different "
        f"{result.way}. Relative to their size, {' and '.join(differ)}.",
        f"{'Padding' if cause == 'padding' else 'A batch mate'} first reaches a real position in "
        f"{place} ({type(module).__name__}).",
    ]
    if result.nan_alone:
        lines.append(f"The {nan}")
    if result.crosses:
        lines.append(_CROSSES)
    if not (result.crosses and result.in_loss):
        lines.append(f"Fix: {_likely_fix(model, module, cause, result.in_loss)}")
    return InvarianceReport(False, result.error, result.layer, True, "\n".join(lines))


def _likely_fix(model: nn.Module, module: nn.Module, cause: str, in_loss: bool) -> str:
    if cause != "padding":
        return _DOCUMENTS if cause == "documents" else _MATES
    if in_loss:
        return _LABELS
    if any(type(part).__module__.startswith("transformers.") for part in model.modules()):
        return _TRANSFORMERS
    if isinstance(module, nn.RNNBase):
        return _RECURRENT
    # By name, so that other libraries' layers count too. A module with children is the user's own.
    name = type(module).__name__.lower()
    is_layer = not list(module.children()) or "attention" in name or "transformer" in name
    return next(
        (fix for kind, fix in _BY_CLASS_NAME.items() if is_layer and kind in name), _GENERAL
    )
