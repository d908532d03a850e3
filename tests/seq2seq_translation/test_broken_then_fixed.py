"""Each case of broken.py fails and is fixed. Then model.py passes where the naive layers failed."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from seq2seq_translation import broken
from seq2seq_translation.collate import Collater
from seq2seq_translation.model import END, PAD, Translator, token_losses
from tests.helpers import TOLERANCE, assert_batch_invariant

pytestmark = pytest.mark.lesson

LONG, SHORT = broken.sentence_pairs()


def small_model():
    """In float64, so that even a small leak shows."""
    return Translator(broken.WORDS, size=8, dropout=0).double()


def alone(sample):
    """The model's arguments for one sample: the source [S, 1], its length, and the target."""
    return sample["input"].T, torch.tensor([sample["input"].numel()]), sample["output"].T


def mixed_samples():
    return [
        {"input": torch.randint(4, 30, (1, n)), "output": torch.randint(4, 30, (1, m))}
        for n, m in [(1, 6), (9, 2), (4, 11), (2, 3)]
    ]


def test_pad_sequence_fails_on_a_leading_one_until_it_is_squeezed(reproduce_and_fix):
    reproduce_and_fix(broken.leading_one)

    batch = Collater(pad_index=1)([LONG, SHORT])
    assert batch["input"].T.tolist() == [[*range(4, 31)], [*range(4, 14)] + [1] * 17]
    assert batch["output"].T.tolist() == [[*range(4, 34)], [*range(4, 16)] + [1] * 18]


def test_the_default_collate_cannot_stack_two_lengths_so_we_pad(reproduce_and_fix):
    reproduce_and_fix(broken.default_collate)


def test_pad_sequence_repeats_a_one_token_sample_until_it_is_squeezed(reproduce_and_fix):
    reproduce_and_fix(broken.one_token)

    sentences = [torch.tensor([[5, 6, 7]]), torch.tensor([[8]])]
    batch = Collater(PAD)([{"input": sentence, "output": sentence} for sentence in sentences])
    assert batch["input"].T.tolist() == [[5, 6, 7], [8, 0, 0]]


def test_a_bidirectional_encoder_reads_the_padding_unless_it_is_packed(reproduce_and_fix):
    reproduce_and_fix(broken.bidirectional)

    model, batch = small_model(), Collater(PAD)([LONG, SHORT])
    encoded, _ = model.encode(batch["input"], batch["input_lengths"])
    expected, _ = model.encoder(model.embed(SHORT["input"][0]))
    assert_batch_invariant(model.encoder, [encoded.memory[1, :10]], [expected])


def test_the_last_state_comes_from_the_padding_unless_it_is_packed(reproduce_and_fix):
    reproduce_and_fix(broken.last_state)

    model, batch = small_model(), Collater(PAD)([LONG, SHORT])
    _, (hidden, cell) = model.encode(batch["input"], batch["input_lengths"])
    _, expected = model.encoder(model.embed(SHORT["input"][0]))
    expected = [both_directions.flatten() for both_directions in expected]
    assert_batch_invariant(model.encoder, [hidden[0, 1], cell[0, 1]], expected)


def test_attention_goes_to_the_padding_unless_it_is_masked(reproduce_and_fix):
    reproduce_and_fix(broken.attention)

    model, batch = small_model(), Collater(PAD)([LONG, SHORT])
    words = model(batch["input"], batch["input_lengths"], batch["output"])
    assert_batch_invariant(model, [words[:12, 1]], [model(*alone(SHORT))[:, 0]])


def test_the_loss_counts_the_padding_unless_it_is_left_out(reproduce_and_fix):
    reproduce_and_fix(broken.loss)

    batch, logits = Collater(PAD)([LONG, SHORT]), torch.randn(30, 2, broken.WORDS)
    losses = token_losses(logits.softmax(2), batch["output"], batch["output_lengths"])
    expected = F.cross_entropy(logits.mT, batch["output"], ignore_index=PAD)
    torch.testing.assert_close(losses.mean(), expected)


def test_a_sentence_gives_the_same_in_a_batch_as_alone():
    """All together: with collate.py and model.py, a sentence gives the same probabilities and
    gradients in a batch as alone, even if the padding is a real word."""
    for training, pad_index in product([True, False], [PAD, 17]):
        model, samples = small_model().train(training), mixed_samples()
        batch = Collater(pad_index)(samples)
        words = model(batch["input"], batch["input_lengths"], batch["output"])  # [T, B, V]
        in_batch = [words[:length, i] for i, length in enumerate(batch["output_lengths"])]
        assert_batch_invariant(model, in_batch, [model(*alone(x))[:, 0] for x in samples])
        torch.testing.assert_close(words.sum(2), torch.ones(11, 4).double(), **TOLERANCE)


def test_translation_is_the_same_alone_and_in_a_batch():
    """A translation is the same in a batch as alone, whether END or the length limit stops it."""
    model, samples = small_model().eval(), mixed_samples()
    batch = Collater(pad_index=17)(samples)
    for end_bias in (0, 3.3, -99):
        model.output.bias.data[END] = end_bias
        in_batch = model.translate(batch["input"], batch["input_lengths"])
        assert in_batch == [model.translate(*alone(sample)[:2])[0] for sample in samples]
    # With a bias of -99, only the limit of 2 * length + 10 stops it.
    assert [len(words) for words in in_batch] == [12, 28, 18, 14]
