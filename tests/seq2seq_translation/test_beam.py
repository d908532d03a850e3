import itertools

import pytest
import torch

from seq2seq_translation import beam
from seq2seq_translation.beam import beam_search
from seq2seq_translation.collate import Collater
from seq2seq_translation.model import END, START, Translator


def inputs(rows, pad_index=17):  # 17 is a real word
    batch = Collater(pad_index)([{"input": row, "output": row} for row in rows])
    return batch["input"], batch["input_lengths"]


def decisive_model(words=30, end_bias=0.0):
    """Untrained, but with weights so large that the next word depends on those before it."""
    model = Translator(words, size=8, dropout=0).double().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(std=0.7)
    model.output.bias[END] = end_bias
    return model


@pytest.fixture
def rows():
    return [torch.randint(4, 30, (1, n)) for n in (1, 9, 4, 2, 6)]


@pytest.mark.parametrize("width", [2, 4, 40])  # 40 is more than there are words
@pytest.mark.parametrize("end_bias", [0, 2, -99])  # at -99 only the length limit stops it
def test_beam_search_is_the_same_alone_and_in_any_batch(rows, width, end_bias):
    model = decisive_model(end_bias=end_bias)
    alone = [beam_search(model, *inputs([row]), width)[0] for row in rows]
    assert beam_search(model, *inputs(rows), width) == alone
    assert beam_search(model, *inputs(rows[:1:-1], pad_index=0), width) == alone[:1:-1]
    if end_bias == -99 and width < 40:
        assert [len(ids) for ids in alone] == [2 * row.numel() + 10 for row in rows]


def test_a_beam_of_one_is_greedy_and_a_wider_one_is_not(rows):
    model = decisive_model()
    greedy = model.translate(*inputs(rows))
    assert beam_search(model, *inputs(rows), 1) == greedy != beam_search(model, *inputs(rows), 4)


@pytest.mark.parametrize("seed", range(5))
def test_a_beam_that_holds_everything_finds_the_best_of_all_sentences(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(beam, "length_limits", lambda lengths: torch.full_like(lengths, 3))
    model, (source, lengths) = decisive_model(words=7), inputs([torch.tensor([[4, 6, END]])])

    def per_token(words):
        target = torch.tensor([START, *words, END])[:, None]
        logs = model(source, lengths, target[:-1]).gather(2, target[1:, :, None]).log().flatten()
        return logs[:3].sum() / len(logs)  # the END that the limit forces costs nothing

    sentences = [list(s) for n in range(4) for s in itertools.product([4, 5, 6], repeat=n)]
    assert beam_search(model, source, lengths, len(sentences)) == [max(sentences, key=per_token)]
