"""Each error reproduced, then fixed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from collatekit import check_invariance
from seq2seq_translation import broken
from seq2seq_translation.collate import Collater
from seq2seq_translation.data import TranslationDataset
from seq2seq_translation.data.synthetic import synthetic_splits
from seq2seq_translation.data.vocab import Vocabulary
from seq2seq_translation.fixed import COLLATE, loss, to_inputs
from seq2seq_translation.model import END, PAD, Translator, token_losses
from tests.helpers import TOLERANCE, assert_batch_invariant, run_pasted


def samples():
    return [
        {"input": torch.randint(4, 30, (1, n)), "output": torch.randint(4, 30, (1, m))}
        for n, m in [(1, 6), (9, 2), (4, 11), (2, 3)]
    ]


def small_model():
    return Translator(30, size=8, dropout=0).double()


def test_pad_sequence_fails_on_a_leading_one():
    message = r"tensor a \(27\) must match the size of tensor b \(10\) at non-singleton dimension 1"
    with pytest.raises(RuntimeError, match=message):
        broken.leading_one()


def test_the_default_collate_fails_on_different_lengths():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        broken.default_collate()


def test_the_fixed_collater_pads_those_sentences_time_major():
    batch = Collater(pad_index=7)(broken.sentence_pairs())
    assert (batch["input"].shape, batch["output"].shape) == ((27, 2), (30, 2))
    assert batch["input"][:, 1].tolist() == [1] * 10 + [7] * 17
    assert batch["input_lengths"].tolist() == [27, 10]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory'")
def test_the_fixed_collater_works_with_the_questions_loader_settings():
    pairs = synthetic_splits()["train"][:70]
    dataset = TranslationDataset.from_pairs(pairs, Vocabulary.from_pairs(pairs))
    assert dataset[0]["input"].shape == (1, dataset.sizes[0][0])
    settings = {"num_workers": 4, "pin_memory": True, "drop_last": True}
    batches = list(DataLoader(dataset, batch_size=16, collate_fn=Collater(PAD), **settings))
    columns = [column for batch in batches for column in batch["input"].T]
    assert [c[c != PAD].tolist() for c in columns] == [source for source, _ in dataset.ids[:64]]


def test_pad_sequence_repeats_a_one_token_sample():
    assert broken.one_token().wrong.tolist() == [8, 8, 8]


@pytest.mark.parametrize("collate", [Collater(PAD), COLLATE])
def test_a_one_token_sample_is_padded(collate):
    rows = [torch.tensor([[5, 6, 7]]), torch.tensor([[8]])]
    source, *_ = to_inputs(collate([{"input": row, "output": row} for row in rows]))
    assert source.T.tolist() == [[5, 6, 7], [8, 0, 0]]


@pytest.mark.parametrize(
    "case", [broken.bidirectional, broken.last_state, broken.attention, broken.loss]
)
def test_padding_silently_changes_the_result(case):
    wrong, right = case()
    assert (wrong - right).abs().max() > 1e-3


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pad_index", [PAD, 17])  # 17 is a real word
def test_a_sentence_gives_the_same_in_a_batch_as_alone(training, pad_index):
    model, pairs = small_model().train(training), samples()
    source, lengths, target, target_lengths = to_inputs(Collater(pad_index)(pairs))
    probabilities = model(source, lengths, target)
    together = [probabilities[:length, index] for index, length in enumerate(target_lengths)]
    alone = [
        model(pair["input"].T, torch.tensor([pair["input"].numel()]), pair["output"].T)[:, 0]
        for pair in pairs
    ]
    assert_batch_invariant(model, together, alone)
    torch.testing.assert_close(probabilities.sum(2), torch.ones_like(target).double(), **TOLERANCE)


def test_the_loss_of_a_batch_is_the_sum_of_its_sentences_losses():
    model, pairs = small_model(), samples()
    together, count = loss(model, COLLATE(pairs))
    alone = sum(loss(model, COLLATE([pair]))[0] for pair in pairs)
    assert count == 5 + 1 + 10 + 2
    assert_batch_invariant(model, [together], [alone])


def test_token_losses_equal_torchs_with_ignore_index():
    logits, target = torch.randn(3, 2, 5).double(), torch.tensor([[1, 2], [3, 0], [4, 0]])
    ours = token_losses(logits.softmax(2), target, torch.tensor([3, 1])).mean()
    torch.testing.assert_close(ours, F.cross_entropy(logits.mT, target, ignore_index=0))


@pytest.mark.parametrize("end_bias", [0, 3.3, -99])  # at -99 only the length limit stops it
def test_translation_is_the_same_alone_and_in_a_batch(end_bias):
    model, pairs = small_model().eval(), samples()
    model.output.bias.data[END] = end_bias
    together = model.translate(*to_inputs(Collater(17)(pairs))[:2])
    assert together == [model.translate(*to_inputs(COLLATE([pair]))[:2])[0] for pair in pairs]
    if end_bias == -99:
        assert [len(ids) for ids in together] == [12, 28, 18, 14]


def test_collatekit_equals_the_plain_collater():
    pairs = samples()
    torch.testing.assert_close(to_inputs(COLLATE(pairs)), to_inputs(Collater(PAD)(pairs)))


def test_collate_and_model_train_when_pasted_into_an_empty_folder(tmp_path):
    program = """
import torch
from collate import Collater
from model import PAD, Translator, token_losses
torch.manual_seed(0)
rows = [torch.randint(4, 20, (1, n)) for n in (2, 5, 3, 7)]
data = [{"input": row, "output": row.flip(1)} for row in rows]
model, losses = Translator(20, size=16, dropout=0), []
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for batch in torch.utils.data.DataLoader(data * 20, 4, collate_fn=Collater(PAD)):
    words = model(batch["input"], batch["input_lengths"], batch["output"][:-1])
    loss = token_losses(words, batch["output"][1:], batch["output_lengths"] - 1).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
print(losses)
"""
    history = run_pasted("seq2seq_translation", tmp_path, program)
    assert history[-1] < history[0] / 2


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


@pytest.mark.parametrize("collate", [Collater(PAD), COLLATE])
def test_check_invariance_passes_the_fixed_model(collate):
    def forward(model, batch):
        source, lengths, target, _ = to_inputs(batch)
        outputs = {"words": model(source, lengths, target), "loss": loss(model, batch)[0]}
        return outputs | {"translations": model.translate(source, lengths)}

    report = check_invariance(Translator(30, size=8), samples(), collate, forward=forward)
    assert report.ok, report
