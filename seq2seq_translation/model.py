"""An LSTM translator that gives a sentence the same result in a batch as alone.

B sentences, S source steps, T target steps, D embedding size, V words in the shared vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

PAD, START, END, UNKNOWN = range(4)
State = tuple[Tensor, Tensor]


def real_steps(lengths: Tensor, tokens: Tensor) -> Tensor:
    """[L, B], True where `tokens` [L, B] holds a real token."""
    return torch.arange(len(tokens), device=tokens.device)[:, None] < lengths.to(tokens.device)


def length_limits(lengths: Tensor) -> Tensor:
    """Each translation's own limit. One from the padded length would depend on the batch."""
    return 2 * lengths + 10


class Encoded(NamedTuple):
    tokens: Tensor  # [B, 1, S]
    real: Tensor  # [B, 1, S]
    memory: Tensor  # [B, S, 2D]


class Translator(nn.Module):
    """The ids from UNKNOWN up to `first_word` stand for unknown words, which can only be copied."""

    def __init__(
        self, vocab_size: int, first_word: int = UNKNOWN + 1, size: int = 128, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.first_word = first_word
        self.embedding = nn.Embedding(vocab_size, size)
        nn.init.normal_(self.embedding.weight, std=size**-0.5)
        self.encoder = nn.LSTM(size, size, bidirectional=True)
        self.decoder = nn.LSTM(size, 2 * size)
        self.query = nn.Linear(2 * size, 2 * size, bias=False)
        self.combine = nn.Linear(4 * size, size)
        self.gate = nn.Linear(size, 1)
        self.output = nn.Linear(size, vocab_size)
        self.output.weight = self.embedding.weight
        self.dropout = nn.Dropout(dropout)

    def forward(self, source: Tensor, lengths: Tensor, previous: Tensor) -> Tensor:
        """Next-token probabilities [T, B, V], for `source` [S, B] and `previous` tokens [T, B]."""
        return self.decode(previous, *self.encode(source, lengths))[0]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens) * self.embedding.embedding_dim**0.5)

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Encoded, State]:
        # Packed, or the backward direction and the last state would read the padding.
        packed = pack_padded_sequence(self.embed(source), lengths.cpu(), enforce_sorted=False)
        outputs, (hidden, cell) = self.encoder(packed)  # hidden, cell [2, B, D]
        memory, _ = pad_packed_sequence(outputs, batch_first=True, total_length=len(source))
        real = real_steps(lengths, source)
        # The decoder starts from both directions' last states, side by side.
        hidden = torch.cat([hidden[:1], hidden[1:]], dim=2)  # [1, B, 2D]
        cell = torch.cat([cell[:1], cell[1:]], dim=2)
        return Encoded(source.T[:, None], real.T[:, None], self.dropout(memory)), (hidden, cell)

    def decode(self, previous: Tensor, source: Encoded, state: State) -> tuple[Tensor, State]:
        # No packing here: the decoder reads left to right, so padding comes after all that is real.
        outputs, state = self.decoder(self.embed(previous), state)
        outputs = outputs.transpose(0, 1)  # [B, T, 2D]
        scores = self.query(outputs) @ source.memory.mT  # [B, T, S]
        attention = scores.masked_fill(~source.real, -torch.inf).softmax(-1)  # none on padding
        context = attention @ source.memory  # [B, T, 2D]
        features = self.combine(self.dropout(torch.cat([outputs, context], dim=-1))).tanh()

        # Hinglish keeps many English words, so a gate chooses between writing and copying.
        write = self.gate(features).sigmoid()  # [B, T, 1]
        words = write * self.output(self.dropout(features)).softmax(-1)  # [B, T, V]
        words = words.scatter_add(2, source.tokens.expand_as(attention), (1 - write) * attention)
        return words.transpose(0, 1), state

    def allowed_words(self, source: Tensor, lengths: Tensor) -> Tensor:
        """[B, V], True for END, the known words, and what each sentence's own tokens can copy."""
        ids = torch.arange(self.embedding.num_embeddings, device=source.device)
        allowed = ((ids >= self.first_word) | (ids == END)).repeat(len(lengths), 1)
        return allowed.scatter(1, source.masked_fill(~real_steps(lengths, source), END).T, True)

    @torch.no_grad()
    def translate(self, source: Tensor, lengths: Tensor) -> list[list[int]]:
        """Greedy translations of a whole batch at once, without START and END."""
        encoded, state = self.encode(source, lengths)
        allowed = self.allowed_words(source, lengths)  # [B, V]
        limits = length_limits(lengths).to(source.device)

        steps = [torch.full_like(limits, START)]
        finished = torch.zeros_like(limits, dtype=torch.bool)
        while not finished.all():
            words, state = self.decode(steps[-1][None], encoded, state)
            best = (words[0] * allowed).argmax(-1)  # [B]
            steps.append(best.masked_fill(len(steps) > limits, END))
            finished |= steps[-1] == END
        return [row[1 : row.index(END)] for row in torch.stack(steps, dim=1).tolist()]


def token_losses(probabilities: Tensor, target: Tensor, lengths: Tensor) -> Tensor:
    """The negative log-likelihood of each real token of `target` [T, B], and of no padding."""
    likelihood = probabilities.gather(2, target[..., None]).squeeze(2)  # [T, B]
    return -(likelihood[real_steps(lengths, target)] + 1e-12).log()
