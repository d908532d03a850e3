"""Say where a leak is, what its operation does with the padding, and how to mend that."""

from .calls import Call, Reshape
from .facts import ATTENTIONS, DIVISIONS, MAXIMA, MINIMA, RANKINGS, SPREADS, is_loss
from .leak import Cause, Leak, Sign
from .randomness import RECURRENT

_BY_CAUSE = {
    Cause.STATISTICS: "BatchNorm takes its statistics from the padding too. Give it the real "
    "positions alone: with the channels last, x[mask] is what a BatchNorm1d takes. Or use a "
    "LayerNorm over the channels.",
    Cause.LOOP: "This loop runs on through the padded steps. Keep a sample's state once it has "
    "ended, as in state = torch.where(mask[:, t, None], new_state, state).",
    Cause.INVERTED_MASK: "This attention's mask is inverted: it hides the real keys. A "
    "key_padding_mask is True on the padding, but the attn_mask of scaled_dot_product_attention is "
    "True on the real keys.",
    Cause.PADDED_CLASSES: "This loss chooses among the positions, and the padded ones take a "
    "share. Fill their logits with torch.finfo(logits.dtype).min first.",
    Cause.PADDED_COUNT: "This divides by a count that includes the padding. Divide by the number "
    "of real targets, mask.sum().",
    Cause.DOCUMENTS: "Packed samples see each other here. Keep them apart at the document "
    "boundaries: attention needs a block-diagonal mask, batch_index[:, None] == batch_index, and "
    "positions that restart. A convolution or an RNN must run on each document by itself.",
    Cause.ROWS_MIXED_UP: "Each sample's prediction is right, but it meets another sample's target "
    "here. Undo any sort by length, and check that both have the same layout and shape.",
    Cause.BY_DESIGN: "This compares the samples with each other, as contrastive, ranking and Cox "
    "losses do by design. If yours shouldn't, check its shapes for a broadcast.",
    Cause.UNKNOWN: "Values differ here that no recorded torch call made. Look first for a collate "
    "function that works on the whole batch. They may also be random, or come from NumPy or "
    "TorchScript.",
    Cause.COLLATE: "The model's input already differs at real positions. Look in the collate "
    "function, and then in any NumPy code before the model, for a step that comes after the "
    "padding, such as normalising. Do that to each sample before you pad.",
}
_BY_SIGN = {
    Sign.RANDOM: "It differs even between copies of one sample, so it looks random, as NumPy's "
    "draws are. For this check, switch that off, or draw with torch.rand.",
    Sign.MIXUP: "This blends each sample with a batch mate, as mixup does by design. To check what "
    "comes after it, switch it off, or choose the mates with torch.randperm.",
    Sign.ALONG_THE_BATCH: "This runs along the batch, so the samples see each other. RNNs, "
    "MultiheadAttention and Transformer layers read [length, batch, features], unless you pass "
    "batch_first=True.",
}
_LOOSE_MASK = (
    "The mask before this lets padding through: it keeps more positions in the batch than the "
    "samples have alone. Check the lengths that it is made from, above all after a stride."
)
_FOREIGN_MASK = (
    "This attention's mask hides real keys, or belongs to another sample. Check its layout. A mask "
    "of [B * heads, L, L] is made with repeat_interleave(heads, 0), and not with repeat."
)
_MEAN = (
    "This averages over the padding too. Sum the real positions and divide by their number, as in "
    "(x * mask).sum(1) / mask.sum(1)."
)
_SUM = "This adds up the padding too, which isn't zero here. Multiply by the mask first."
_COUNT = "This divides by the padded length. Divide by each sample's own length."
_MAX = "The padding can win this max. Fill it with torch.finfo(x.dtype).min first."
_MIN = "The padding can win this min. Fill it with torch.finfo(x.dtype).max first."
_RANKING = (
    "The padding is ranked with the real positions here. Fill it with a value that is never "
    "picked, or rank each sample's real positions alone."
)
_CONVOLUTION = (
    "This convolution reads the padding next to a sample's edge, which isn't zero. Multiply its "
    "input by the mask. Do so before every convolution, since each one writes into the padding."
)
_NORM = (
    "This norm takes its statistics from the padding too. Compute them over the real positions "
    "only, or normalise each position over its features, as LayerNorm does."
)
_ATTENTION = (
    "This attention gives weight to the padding. Mask the padded keys: key_padding_mask=~mask for "
    "MultiheadAttention, src_key_padding_mask=~mask for Transformer layers, and a boolean "
    "attn_mask=mask[:, None, None] for scaled_dot_product_attention. If the model takes an "
    "attention_mask, pass it."
)
_SOFTMAX = (
    "This softmax gives weight to the padding. Mask the padded keys before it, with "
    "scores.masked_fill(~mask, torch.finfo(scores.dtype).min). If the model takes an "
    "attention_mask, pass it."
)
_ALL_MASKED = (
    "A row here has every key masked, so its softmax is NaN, which then spreads. Check that the "
    "mask isn't inverted. With left padding and a causal mask, let each position attend to itself, "
    "or mask with torch.finfo(dtype).min in place of -inf."
)
_NAN = (
    "The padding makes NaN here, in the result or its gradient, and a mask that multiplies doesn't "
    "remove it. Give the padding a harmless value before this, with masked_fill."
)
_PACK = "Run it on pack_padded_sequence(x, lengths, enforce_sorted=False)"
_LAST_STEP = (
    "For a shorter sample, this index falls on the padding. The last real step is "
    "x[torch.arange(len(x)), lengths - 1]. That and x[:, 0] need right padding, while x[:, -1] and "
    "generate() need left padding."
)
_BAG = "This pools the padding too. Give EmbeddingBag your pad id as padding_idx, or pass offsets."
_OFFSETS = (
    "These indices point into another sample of the batch. Add to each sample's indices the number "
    "of rows that come before it."
)
_INDEXING = {"getitem", "select", "gather", "index_select"}
_POSITIONS = (
    "The positions here count the padding, as happens with left padding. Pad on the right, or "
    "count from the mask: position_ids=(mask.cumsum(1) - 1).clamp(min=0)."
)
_TARGETS = (
    "The loss counts the padded labels. Pad them with -100, or set ignore_index to their pad value."
)
_FIRST_TOKEN = (
    "With left padding, ignore each sample's first token too, since it is predicted from padding."
)
_MASKED_LOSS = (
    "The loss counts the padded targets. Keep a loss for each position, with reduction='none', and "
    "take (losses * mask).sum() / mask.sum()."
)
_MATES = (
    "This mixes the samples of a batch. Check that its dim isn't the batch's, that no view or "
    "reshape before it should be a transpose, and that any sort is undone."
)
_RESIZE = "This works from the padded size or edge. Crop each sample to its own size first."
_GENERAL = (
    "Its result depends on the padded positions or their number. Use the real ones alone, and "
    "check that no view or reshape before it should be a transpose."
)

_SOFTMAXES = {"softmax", "log_softmax", "logsumexp"}
_SUMS = {"sum", "cumsum", "matmul", "bmm", "einsum", "norm", "linalg_vector_norm", "normalize"}
_SUMS |= {"index_add", "scatter_add", "fold"}
_BY_NAME = {
    **dict.fromkeys(DIVISIONS, _COUNT),
    **dict.fromkeys(MAXIMA, _MAX),
    **dict.fromkeys(MINIMA, _MIN),
    **dict.fromkeys(RANKINGS, _RANKING),
    **dict.fromkeys(ATTENTIONS, _ATTENTION),
    **dict.fromkeys(_SOFTMAXES, _SOFTMAX),
    **dict.fromkeys(SPREADS | {"mean"}, _MEAN),
    **dict.fromkeys(_SUMS, _SUM),
    **dict.fromkeys(_INDEXING, _LAST_STEP),
    **dict.fromkeys(["add", "iadd", "radd", "embedding", "cat"], _POSITIONS),
    **dict.fromkeys(["interpolate", "pad", "stft", "roll", "linspace"], _RESIZE),
    "embedding_bag": _BAG,
}


def describe(leak: Leak) -> list[str]:
    """Lines for a report: the place, the operation, and the fix."""
    call, place = leak.call, leak.call.place
    lines = [str(place.line)] if place.line else []
    operation = f"The operation is {_spoken(call.name)}"
    if call.name == "input":
        operation = f"A tensor of shape {list(call.shape)} is first used here"
    if place.module:
        operation += f', in "{place.module}" ({place.module_class})'
    elif place.module_class:
        operation += f", in {place.module_class}"
    lines.append(f"{operation}.")
    if place.users_line and place.users_line != place.line:
        lines.append(f"It is called from {place.users_line}")
    if leak.wrong_pad_id:
        expecting, pad_id = leak.wrong_pad_id
        lines += _on_pad_id(call, expecting, pad_id)
        if expecting.name != "embedding":
            return lines
        lines.append("An embedding's padding_idx only gives zeros, so you may need a mask too.")
    fix = _fix(leak)
    reshape = _reshape_before(call) if leak.is_fault else None
    if reshape and reshape.swaps_sizes and leak.cause is Cause.PADDING and not leak.in_loss:
        fix = "Padding reaches real positions here."  # which needn't be this operation's fault
    lines.append(fix)
    if reshape and (reshape.swaps_sizes or fix is _MATES):
        lines.append(
            f"The cause may be a reshape from {list(reshape.before)} to {list(reshape.after)}, "
            "which leaves the values in their order. To swap dims, use transpose or permute."
        )
        lines.append(f"It is at {reshape.place.line}")
    if leak.moved_by:
        lines.append(
            f"The cause may be an earlier {leak.moved_by.name}, which works from the padded size. "
            "Apply it to each sample's real positions alone."
        )
        lines.append(f"It is at {leak.moved_by.place.line}")
    return lines


def _reshape_before(call: Call) -> Reshape | None:
    """That of the call's first input, also through activations."""
    while call.inputs:
        call = call.inputs[0]
        if call.reshape or [source.size for source in call.inputs] != [call.size]:
            return call.reshape
    return None


def _fix(leak: Leak) -> str:
    call, name = leak.call, leak.call.name
    if leak.sign in _BY_SIGN:
        return _BY_SIGN[leak.sign]
    if leak.cause is Cause.DOCUMENTS and name in _INDEXING | {"index_add", "scatter_add"}:
        return _OFFSETS
    if leak.cause in _BY_CAUSE:
        return _BY_CAUSE[leak.cause]
    if leak.cause is Cause.POSITIONS:
        return _POSITIONS
    if leak.cause is Cause.COULD_WIN:
        return f"{_BY_NAME[name]} It only happens to lose on these samples."
    if leak.cause is Cause.NAN:
        return _ALL_MASKED if name in ATTENTIONS | _SOFTMAXES else _NAN
    if leak.cause is Cause.MATES:
        return _FOREIGN_MASK if call.facts.get("has_mask") else _MATES
    if leak.sign is Sign.LOOSE_MASK and (name == "sum" or name.startswith("conv")):
        return _LOOSE_MASK
    if call.facts.get("has_mask"):
        return f"It has a mask, but that lets padding through. {_ATTENTION}"
    if name in ("cross_entropy", "nll_loss"):
        ignores_some = call.facts.get("pad_id") in call.facts.get("ids", ())
        return f"{_TARGETS} {_FIRST_TOKEN}" if ignores_some else _TARGETS
    if name == "ctc_loss":
        return "This loss reads the padding. Pass each sample's real input and target length."
    if is_loss(name) or (leak.in_loss and call.size == 1 and call.is_learned):
        return _MASKED_LOSS
    if name in RECURRENT:
        return _on_rnn(call)
    if name.endswith("_cell"):
        return _BY_CAUSE[Cause.LOOP]
    if name.startswith("conv"):
        return _GENERAL if call.facts.get("is_pointwise") else _CONVOLUTION
    if name.endswith("_norm") and not name.startswith("linalg"):
        return _NORM
    if "avg_pool" in name:
        return _MEAN
    if name.startswith("fft"):
        return _RESIZE
    if name == "mul" and len(call.inputs) == 1:  # by a number, such as 1 / length
        return _COUNT
    return _BY_NAME.get(name.removesuffix("_with_indices"), _GENERAL)


def _on_rnn(call: Call) -> str:
    if call.facts["result"] > 0:
        return f"This RNN's last state comes after the padding. {_PACK}, which gives the real one."
    if call.facts.get("bidirectional"):
        return f"This RNN's backward direction starts in the padding. {_PACK}."
    return f"This RNN reads padding before the sample. Pad on the right. {_PACK}."


def _on_pad_id(call: Call, expecting: Call, pad_id: int) -> list[str]:
    expected = expecting.facts["pad_id"]
    if is_loss(expecting.name):
        return [f"{_TARGETS} They are padded with {pad_id}, and ignore_index is {expected}."]
    lines = [
        f"The batch is padded with id {pad_id}, but the model takes {expected} for padding. "
        f"Pad with {expected}, or tell the model your pad id."
    ]
    if expecting.place.line != call.place.line:
        lines.append(f"It expects {expected} at {expecting.place.line}")
    return lines


def _spoken(name: str) -> str:
    names = {"getitem": "indexing", "multi_head_attention_forward": "multi-head attention"}
    return names.get(name, name)
