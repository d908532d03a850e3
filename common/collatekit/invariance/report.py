"""The outcome of a check, and the likely fix for each kind of layer."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True, repr=False)
class InvarianceReport:
    """`ok` is True only if something was checked and nothing differed.

    error    the largest difference in outputs or gradients, relative to their size
    layer    the qualified name of the first module in which padding reaches a real position;
             "" for the model's own forward, and None if there is none
    checked  False if the samples gave no way to tell
    """

    ok: bool
    error: float
    layer: str | None
    checked: bool
    message: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


_RECURRENT = (
    "run it on pack_padded_sequence(x, lengths, enforce_sorted=False), and take the last state "
    "from what it returns."
)
_ATTENTION = (
    "mask the padded keys. MultiheadAttention and Transformer layers want key_padding_mask=~mask "
    "(True = ignore); scaled_dot_product_attention wants True = attend. Packed documents need a "
    "block-diagonal mask, batch_index[:, None] == batch_index."
)
_BY_CLASS_NAME = {
    "conv": "zero the padding before every convolution, or wrap the net in collatekit.masked().",
    "norm": "take the statistics from real positions only, or wrap a conv net in masked().",
    "pool": "divide by the real size in a mean, and fill the padding with -inf before a max.",
    "attention": _ATTENTION,
    "transformer": _ATTENTION,
    "embeddingbag": "pass offsets, or give the padding a weight of 0.",
    "embedding": "count positions from the mask, (mask.cumsum(1) - 1).clamp(min=0), or use "
    "Packed.positions.",
    "loss": "leave the padded targets out, with ignore_index or the mask, and divide by the rest.",
}
_GENERAL = (
    "look there for a step that runs along the padded dim. A mean must divide by the real length, "
    "and the last step is x[torch.arange(B), lengths - 1], not x[:, -1]. For attention, "
    + _ATTENTION
)


def likely_fix(module: nn.Module) -> str:
    if isinstance(module, nn.RNNBase):
        return _RECURRENT
    # By name, so that other libraries' layers count too. A module with children is the user's own.
    name = type(module).__name__.lower()
    is_layer = not list(module.children()) or "attention" in name or "transformer" in name
    return next(
        (fix for kind, fix in _BY_CLASS_NAME.items() if is_layer and kind in name), _GENERAL
    )
