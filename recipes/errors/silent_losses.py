"""Faults that raise nothing, in the labels and the loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from collatekit import BucketBatchSampler, Pad

from .entry import Pair, entry


@entry(symptom="The model never learns to stop")
def pad_equals_eos() -> Pair:
    """The pad id is also the end token, so masking by value hides every end."""
    samples = [tensor([5, 6, 2]), tensor([7, 2])]
    ids = pad_sequence(samples, batch_first=True, padding_value=2)
    wrong = ids.masked_fill(ids == 2, -100)
    right = pad_sequence(samples, batch_first=True, padding_value=-100)
    assert right.tolist() == [[5, 6, 2], [7, 2, -100]]
    # With collatekit
    batch = Pad(2)(samples)  # its mask comes from the lengths
    assert batch.data.masked_fill(~batch.mask, -100).tolist() == [[5, 6, 2], [7, 2, -100]]
    return wrong, right


@entry(symptom="The loss is too high, and class 0 is predicted too often")
def labels_padded_with_zero() -> Pair:
    """0 is a class. Pad labels with -100, which the loss ignores."""
    logits, labels = (
        [tensor([[0.0, 4.0]] * 3), tensor([[4.0, 0.0]])],
        [tensor([1] * 3), tensor([0])],
    )
    padded = pad_sequence(logits, batch_first=True).mT  # [B, classes, L]
    wrong = F.cross_entropy(padded, pad_sequence(labels, batch_first=True))
    right = F.cross_entropy(padded, pad_sequence(labels, batch_first=True, padding_value=-100))
    assert_close(right, F.cross_entropy(torch.cat(logits), torch.cat(labels)))
    # With collatekit
    loss = F.cross_entropy(padded, Pad(-100)(labels).data)
    assert_close(loss, F.cross_entropy(torch.cat(logits), torch.cat(labels)))
    return wrong, right


@entry(symptom="The loss is NaN, and the gradients are zero")
def truncation_removes_all_labels() -> Pair:
    """Truncation cut off every target, so the mean is 0 / 0. Cut the prompt instead. The
    [doctor](doctor.md) lists such samples, and `Pad(size=...)` never cuts."""
    logits, labels = torch.zeros(2, 2), tensor([-100, -100, 1])
    wrong = F.cross_entropy(logits, labels[:2])
    right = F.cross_entropy(logits, labels[-2:])
    assert_close(right, tensor(2.0).log())
    return wrong, right


@entry(symptom="The CTC loss is infinite, or a sample teaches nothing")
def ctc_target_longer_than_input() -> Pair:
    """CTC needs an input step for each label, and one more between two equal labels. The steps that
    count are those left after the model's strides: here 6 frames become 2 steps, for 3 labels. Use
    a smaller stride, or leave such samples out of the data set. `zero_infinity=True` only hides the
    fault, by giving those samples a loss of 0 and no gradient."""
    frames, target = torch.zeros(4, 6), tensor([1, 2, 3])  # [classes, T], where class 0 is blank

    def loss(stride: Any) -> Any:
        steps = F.avg_pool1d(frames, stride).T.log_softmax(1)  # [T / stride, classes]
        return F.ctc_loss(steps, target, tensor(len(steps)), tensor(3), reduction="sum")

    wrong = loss(stride=3)
    right = loss(stride=2)
    assert_close(right, -tensor(1 / 4**3).log())  # one alignment, of three labels at 1/4 each
    return wrong, right


@entry(symptom="Gradient accumulation changes the loss")
def mean_of_means() -> Pair:
    """Pieces with different numbers of tokens get equal weight. Sum, and divide once."""
    pieces = [tensor([4.0]), tensor([1.0, 1.0, 1.0])]
    wrong = torch.stack([piece.mean() for piece in pieces]).mean()
    right = torch.stack([piece.sum() for piece in pieces]).sum() / sum(map(len, pieces))
    assert right == torch.cat(pieces).mean()
    return wrong, right


@entry(symptom="With a token budget, the model favours the classes of long samples")
def budget_with_mean_loss() -> Pair:
    """Under a budget, a batch holds many short samples or a few long ones. A mean gives every batch
    the same weight, so here a long sample counts ten times as much as a short one. Sum the loss,
    and divide it by a number that is the same in every step, such as the mean batch size. The
    values are the share of long samples that a model learns, where the truth is a half."""
    lengths, is_long = [40] * 10 + [400] * 10, tensor([0.0] * 10 + [1.0] * 10)
    batches = [list(range(10))] + [[i] for i in range(10, 20)]  # 400 tokens in each

    def learned_share(batches: Any, reduce: Any) -> Any:
        logit = torch.zeros((), requires_grad=True)
        for _ in range(50):  # one step for each epoch, so that the order of batches adds no noise
            losses = -is_long * F.logsigmoid(logit) - (1 - is_long) * F.logsigmoid(-logit)
            total = torch.stack([reduce(losses[batch]) for batch in batches]).sum()
            logit = logit - 0.5 * torch.autograd.grad(total, logit)[0]
        return logit.sigmoid()

    wrong = learned_share(batches, torch.mean)
    mean_batch_size = len(lengths) / len(batches)
    right = learned_share(batches, lambda losses: losses.sum() / mean_batch_size)
    assert_close(right, is_long.mean())
    # With collatekit
    sampler = BucketBatchSampler(lengths, budget=400)
    share = learned_share(list(sampler), lambda losses: losses.sum() / sampler.mean_batch_size)
    assert_close(share, is_long.mean())
    return wrong, right
