"""collatekit's batches agree with collate.py's, and `check_invariance` with the lesson."""

import pytest
import torch
from torch import nn

from collatekit import check_invariance
from seq2seq_translation.collate import Collater
from seq2seq_translation.fixed import loss
from seq2seq_translation.model import PAD, Translator
from seq2seq_translation.strategies import pad_with_collatekit
from tests.helpers import assert_batch_invariant


def samples():
    return [
        {"input": torch.randint(4, 30, (1, n)), "output": torch.randint(4, 30, (1, m))}
        for n, m in [(1, 6), (9, 2), (4, 11), (2, 3)]
    ]


def test_the_loss_of_a_batch_is_the_sum_of_its_sentences_losses():
    model, pairs, collate = Translator(30, size=8, dropout=0).double(), samples(), Collater(PAD)
    together, count = loss(model, collate(pairs))
    alone = sum(loss(model, collate([pair]))[0] for pair in pairs)
    assert count == 5 + 1 + 10 + 2
    assert_batch_invariant(model, [together], [alone])


def test_collatekit_equals_the_plain_collater():
    pairs = samples()
    torch.testing.assert_close(pad_with_collatekit(pairs), Collater(PAD)(pairs))


class Attention(nn.Module):
    def forward(self, x):
        return (x.sum(2, keepdim=True).softmax(0) * x).sum(0)


@pytest.mark.parametrize(
    ("layer", "use"),
    [
        (nn.LSTM(30, 3, bidirectional=True), lambda lstm, x, _: lstm(x)[0]),
        (nn.LSTM(30, 3), lambda lstm, x, _: lstm(x)[1][0]),
        (Attention(), lambda attention, x, _: attention(x)),
        (nn.CrossEntropyLoss(), lambda loss, x, tokens: loss(x.mT, tokens)),
    ],
)
def test_check_invariance_names_the_layer_that_reads_the_padding(layer, use):
    def forward(model, batch):
        return use(model["culprit"], model["embedding"](batch["input"]), batch["input"])

    model = nn.ModuleDict({"embedding": nn.Embedding(30, 30), "culprit": layer})
    assert check_invariance(model, samples(), Collater(PAD), forward=forward).layer == "culprit"


@pytest.mark.parametrize("collate", [Collater(PAD), pad_with_collatekit])
def test_check_invariance_passes_the_fixed_model(collate):
    def forward(model, batch):
        source, lengths, target = batch["input"], batch["input_lengths"], batch["output"]
        outputs = {"words": model(source, lengths, target), "loss": loss(model, batch)[0]}
        return outputs | {"translations": model.translate(source, lengths)}

    report = check_invariance(Translator(30, size=8), samples(), collate, forward=forward)
    assert report.ok, report
