"""Every way in which batching sentences of shape [1, L] fails, run for real."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Mismatch, run_cases
from examplekit.errors import run_command

CASES = Cases()


def sentence_pairs() -> Any:
    """A list of two samples, which serves as a dataset."""
    lengths = [(27, 30), (10, 12)]
    return [
        {"input": torch.ones(1, n).long(), "output": torch.ones(1, m).long()} for n, m in lengths
    ]


def embedded_sentences() -> tuple[Tensor, Tensor]:
    """A long sentence [9, 4] and a short one [2, 4]."""
    return torch.randn(9, 4), torch.randn(2, 4)


@CASES.add(
    raises="The size of tensor a (27) must match the size of tensor b (10) at non-singleton "
    "dimension 1",
    cause="pad_sequence pads dim 0, and the other dims must be equal. In [1, L], dim 0 is the 1.",
    fix="squeeze(0) each sentence first, as Collater in collate.py does.",
)
def leading_one() -> None:
    """pad_sequence on sentences of shape [1, L]."""

    class Collater:
        def __init__(self, pad_index: int) -> None:
            self.pad_index = pad_index

        def __call__(self, samples: list[dict[str, Tensor]]) -> Tensor:
            inputs = [sample["input"] for sample in samples]  # [1, 27] and [1, 10]
            return pad_sequence(inputs, batch_first=False, padding_value=self.pad_index)

    next(iter(DataLoader(sentence_pairs(), batch_size=2, collate_fn=Collater(0))))


@CASES.add(
    raises="stack expects each tensor to be equal size",
    cause="The default collate only stacks, and the sentences differ in length.",
    fix="Pass collate_fn=Collater(pad_index) from collate.py.",
)
def default_collate() -> None:
    """A DataLoader with no collate_fn."""
    next(iter(DataLoader(sentence_pairs(), batch_size=2)))


@CASES.add(
    cause="pad_sequence copies with broadcasting, so [1, 1] fills the whole row of [1, 3].",
    fix="squeeze(0) each sentence first.",
)
def one_token() -> Mismatch:
    """A one-token sentence is repeated instead of padded."""
    sentences = [torch.tensor([[5, 6, 7]]), torch.tensor([[8]])]
    wrong = pad_sequence(sentences)[0, 1]
    right = pad_sequence([sentence.squeeze(0) for sentence in sentences])[:, 1]
    return Mismatch(wrong, right)


@CASES.add(
    cause="The backward direction starts in the padding, and carries it into every real step.",
    fix="Run the LSTM on a pack_padded_sequence, as Translator.encode does.",
)
def bidirectional() -> Mismatch:
    """A bidirectional encoder reads the padding."""
    long, short = embedded_sentences()
    lstm = nn.LSTM(4, 2, bidirectional=True)
    in_batch, _ = lstm(pad_sequence([long, short]))
    alone, _ = lstm(short)
    return Mismatch(wrong=in_batch[0, 1], right=alone[0])  # the short sentence's first step


@CASES.add(
    cause="The LSTM runs on through the padding, so its last state is not the sentence's.",
    fix="Pack the input: the state that the LSTM returns is then from each sentence's real end.",
)
def last_state() -> Mismatch:
    """The last state comes from the padding."""
    long, short = embedded_sentences()
    lstm = nn.LSTM(4, 3)
    _, (in_batch, _) = lstm(pad_sequence([long, short]))
    _, (alone, _) = lstm(short)
    return Mismatch(wrong=in_batch[0, 1], right=alone[0])


@CASES.add(
    cause="Padding scores 0, and softmax gives a score of 0 its share of the weight.",
    fix="masked_fill the padded scores with -inf before the softmax, as Translator.decode does.",
)
def attention() -> Mismatch:
    """Attention goes to the padding."""
    long, short = embedded_sentences()
    query = torch.randn(4) / 2
    in_batch = (pad_sequence([long, short]) @ query).softmax(0)  # [9, 2]
    alone = (short @ query).softmax(0)
    return Mismatch(wrong=in_batch[:2, 1], right=alone)  # the weights on the two real words


@CASES.add(
    cause="Padding counts as a target, so the loss depends on the batch mates.",
    fix="Average over real tokens only, with token_losses in model.py or with ignore_index.",
)
def loss() -> Mismatch:
    """The loss counts the padding."""
    logits = embedded_sentences()  # as scores for 4 words
    targets = [torch.randint(1, 4, (9,)), torch.randint(1, 4, (2,))]
    wrong = F.cross_entropy(pad_sequence([*logits]).flatten(0, 1), pad_sequence(targets).flatten())
    right = F.cross_entropy(torch.cat(logits), torch.cat(targets))
    return Mismatch(wrong, right)


if __name__ == "__main__":
    run_command(lambda: run_cases(CASES))
