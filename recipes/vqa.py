"""Visual question answering, batched as ALBEF does it: any number of weighted answers per question.

B questions, A answers in all, L question tokens, T answer tokens, D features.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from collatekit import Collate, Pack, Pad, Stack

WORDS, START = 20, 1


def make_samples() -> list[Any]:
    """Synthetic samples [image, label, question, answers]."""

    def answers(*lengths: int) -> list[dict[str, Any]]:
        return [
            {"tokens": torch.randint(2, WORDS, (n,)), "weight": 1 / len(lengths)} for n in lengths
        ]

    shapes = [(5, (2, 1, 3)), (5, (1,)), (3, ()), (7, (4, 2))]
    return [
        [torch.rand(3, 8, 8), label, torch.randint(2, WORDS, (length,)), answers(*lengths)]
        for label, (length, lengths) in enumerate(shapes)
    ]


def plain_collate(samples: list[Any]) -> dict[str, Tensor]:
    images, labels, questions, answer_lists = zip(*samples, strict=True)
    flat = [answer for answers in answer_lists for answer in answers]
    tokens = [answer["tokens"] for answer in flat]
    return {
        "images": torch.stack(images),
        "labels": torch.tensor(labels),
        "questions": pad_sequence(list(questions), batch_first=True),  # [B, L]
        "question_lengths": torch.tensor([len(question) for question in questions]),
        "answers": pad_sequence(tokens, True, -100) if flat else torch.zeros(0, 0).long(),  # [A, T]
        "weights": torch.tensor([answer["weight"] for answer in flat]),  # [A]
        "counts": torch.tensor([len(answers) for answers in answer_lists]),  # [B]
    }


ANSWER = Collate({"tokens": Pad(-100, dtype=torch.int64), "weight": Stack()})
COLLATE = Collate({2: Pad(), 3: Pack(ANSWER)})


def kit_collate(samples: list[Any]) -> dict[str, Tensor]:
    images, labels, questions, answers = COLLATE(samples)
    return {
        "images": images,
        "labels": labels,
        "questions": questions.data,
        "question_lengths": questions.lengths,
        "answers": answers.values["tokens"].data,
        "weights": answers.values["weight"],
        "counts": answers.lengths,
    }


class Model(nn.Module):
    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.see, self.embed = nn.Linear(3 * 8 * 8, size), nn.Embedding(WORDS, size)
        self.decoder, self.output = nn.GRU(size, size, batch_first=True), nn.Linear(size, WORDS)

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """[B], each question's loss."""
        lengths = batch["question_lengths"][:, None]
        real = torch.arange(batch["questions"].shape[1]) < lengths  # [B, L]
        asked = (self.embed(batch["questions"]) * real[..., None]).sum(1) / lengths
        states = (self.see(batch["images"].flatten(1)) + asked).tanh()  # [B, D]

        # Each question's state, once for each of its answers.
        owner = torch.repeat_interleave(batch["counts"])  # [A]
        per_answer = self.answer_losses(states[owner], batch["answers"]) * batch["weights"]
        return states.new_zeros(len(states)).index_add(0, owner, per_answer)

    def answer_losses(self, states: Tensor, answers: Tensor) -> Tensor:
        """[A], for `states` [A, D] and `answers` [A, T]."""
        # The -100 that the loss ignores would crash the embedding, so the inputs take the pad id.
        previous = F.pad(answers.clamp(min=0), (1, 0), value=START)  # [A, T + 1]
        outputs, _ = self.decoder(self.embed(previous), states[None])
        logits = self.output(outputs[:, :-1])  # [A, T, words]
        return F.cross_entropy(logits.mT, answers, reduction="none").sum(1)


class KitModel(Model):
    """The same on COLLATE's own batch, which pools in one call."""

    def forward(self, batch: Any) -> Tensor:
        images, _, questions, answers = batch
        asked = questions.with_data(self.embed(questions.data)).mean()  # [B, D]
        states = (self.see(images.flatten(1)) + asked).tanh()
        losses = self.answer_losses(states[answers.batch_index], answers.values["tokens"].data)
        return answers.with_values(losses * answers.values["weight"]).sum()


def main() -> None:
    samples = make_samples()
    try:
        default_collate(samples[:2])  # even with questions of equal length
    except RuntimeError as error:
        print(f"the default collate: {error}")
    batch = kit_collate(samples)
    print(f"answers per question {batch['counts'].tolist()}, as {list(batch['answers'].shape)}")
    print(f"loss {Model()(batch).sum() / len(samples):.3f}")  # over questions, not answers


if __name__ == "__main__":
    main()
