"""Every way in which batching sentences of shape [1, L] fails, each beside its fix.

python -m seq2seq_translation.broken             runs them all
python -m seq2seq_translation.broken one-token   runs one; --list names them

Each case is checked: it must fail as it says, and `fixed` must equal `right`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Values, fails, run_cases
from examplekit.errors import run_command
from seq2seq_translation.collate import Collater
from seq2seq_translation.model import PAD

CASES = Cases()
WORDS = 40  # in the vocabulary


def sentence_pairs() -> Any:
    """A list of a long and a short sample, which serves as a dataset. Words count up from 4."""
    return [
        {"input": 4 + torch.arange(27)[None], "output": 4 + torch.arange(30)[None]},
        {"input": 4 + torch.arange(10)[None], "output": 4 + torch.arange(12)[None]},
    ]


def embedded_inputs() -> tuple[Tensor, Tensor, Tensor]:
    """The padded batch [27, 2, 4], its lengths [2], and the short sentence alone [10, 4]."""
    samples = sentence_pairs()
    batch = Collater(PAD)(samples)
    embedding = nn.Embedding(WORDS, 4, padding_idx=PAD)  # so the padding is all zeros
    return embedding(batch["input"]), batch["input_lengths"], embedding(samples[1]["input"][0])


@CASES.add(
    raises="The size of tensor a (27) must match the size of tensor b (10) at non-singleton "
    "dimension 1"
)
def leading_one() -> Values:
    """pad_sequence on sentences of shape [1, L]."""

    def collate(samples: list[dict[str, Tensor]]) -> Tensor:
        inputs = [sample["input"] for sample in samples]  # [1, 27] and [1, 10]
        return pad_sequence(inputs, batch_first=False, padding_value=PAD)

    with fails():
        next(iter(DataLoader(sentence_pairs(), batch_size=2, collate_fn=collate)))

    # Cause: pad_sequence pads dim 0, and the other dims must be equal. In [1, L], dim 0 is the 1.
    # Fix: squeeze(0) each sentence first, as Collater in collate.py does.
    def fixed_collate(samples: list[dict[str, Tensor]]) -> Tensor:
        inputs = [sample["input"].squeeze(0) for sample in samples]  # [27] and [10]
        return pad_sequence(inputs, batch_first=False, padding_value=PAD)  # [27, 2]

    batch = next(iter(DataLoader(sentence_pairs(), batch_size=2, collate_fn=fixed_collate)))
    fixed = batch[:, 1]  # the short sentence
    right = torch.tensor([*range(4, 14)] + [PAD] * 17)
    return Values(right, fixed)


@CASES.add(raises="stack expects each tensor to be equal size")
def default_collate() -> Values:
    """A DataLoader with no collate_fn."""
    with fails():
        next(iter(DataLoader(sentence_pairs(), batch_size=2)))

    # Cause: The default collate only stacks, and the sentences differ in length.
    # Fix: Pad them and keep their lengths, with Collater from collate.py.
    batch = next(iter(DataLoader(sentence_pairs(), batch_size=2, collate_fn=Collater(PAD))))
    fixed = batch["input"][: batch["input_lengths"][1], 1]  # the short sentence's real tokens
    right = sentence_pairs()[1]["input"][0]
    return Values(right, fixed)


@CASES.add()
def one_token() -> Values:
    """A one-token sentence is repeated instead of padded."""
    sentences = [torch.tensor([[5, 6, 7]]), torch.tensor([[8]])]
    wrong = pad_sequence(sentences)[0, 1]  # the second sentence
    right = torch.tensor([8, 0, 0])

    # Cause: pad_sequence copies with broadcasting, so [1, 1] fills the whole row of [1, 3].
    # Fix: squeeze(0) each sentence first. A bare squeeze() would remove a length of 1 too.
    fixed = pad_sequence([sentence.squeeze(0) for sentence in sentences])[:, 1]
    return Values(right, fixed, wrong)


@CASES.add()
def bidirectional() -> Values:
    """A bidirectional encoder reads the padding."""
    padded, lengths, short = embedded_inputs()
    lstm = nn.LSTM(4, 2, bidirectional=True)
    in_batch, _ = lstm(padded)
    alone, _ = lstm(short)
    wrong, right = in_batch[9, 1], alone[9]  # at the short sentence's last word

    # Cause: The backward direction starts in the padding, and carries it into the real steps.
    # Fix: Run the LSTM on a packed sequence, as Translator.encode in model.py does.
    packed, _ = lstm(pack_padded_sequence(padded, lengths, enforce_sorted=False))
    in_batch, _ = pad_packed_sequence(packed)
    fixed = in_batch[9, 1]
    return Values(right, fixed, wrong)


@CASES.add()
def last_state() -> Values:
    """The last state comes from the padding."""
    padded, lengths, short = embedded_inputs()
    lstm = nn.LSTM(4, 3)
    _, (in_batch, _) = lstm(padded)
    _, (alone, _) = lstm(short)
    wrong, right = in_batch[0, 1], alone[0]  # the short sentence's hidden state

    # Cause: The LSTM runs on through the padding, so its last state is not the sentence's.
    # Fix: Pack the input. The LSTM then returns the state at each sentence's real end.
    _, (in_batch, _) = lstm(pack_padded_sequence(padded, lengths, enforce_sorted=False))
    fixed = in_batch[0, 1]
    return Values(right, fixed, wrong)


@CASES.add()
def attention() -> Values:
    """Attention goes to the padding."""
    padded, lengths, short = embedded_inputs()
    query = torch.randn(4) / 2
    scores = padded @ query  # [27, 2]
    wrong = scores.softmax(0)[:3, 1]  # the weights on the short sentence's first three words
    right = (short @ query).softmax(0)[:3]

    # Cause: Padding scores 0, and softmax gives a score of 0 its share of the weight.
    # Fix: Set the padded scores to -inf before the softmax, as Translator.decode in model.py does.
    real = torch.arange(len(padded))[:, None] < lengths  # [27, 2]
    fixed = scores.masked_fill(~real, -torch.inf).softmax(0)[:3, 1]
    return Values(right, fixed, wrong)


@CASES.add()
def loss() -> Values:
    """The loss counts the padding."""
    samples = sentence_pairs()
    target = Collater(PAD)(samples)["output"]  # [30, 2]
    logits = torch.randn(30, 2, WORDS)
    logits[12:, 1, PAD] = 10  # a model soon learns to predict the padding
    wrong = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    real_logits = torch.cat([logits[:30, 0], logits[:12, 1]])
    right = F.cross_entropy(real_logits, torch.cat([sample["output"][0] for sample in samples]))

    # Cause: Padding counts as a target, so the loss depends on the batch mates.
    # Fix: Average over real tokens only, with ignore_index or with token_losses in model.py.
    fixed = F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=PAD)
    return Values(right, fixed, wrong)


if __name__ == "__main__":
    run_command(lambda: run_cases(CASES))
