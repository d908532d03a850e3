"""Beam search for a whole batch, which gives a sentence the same result in any batch.

B sentences, K rows for each of them, V words, T steps so far. A sentence's rows compete only among
themselves, and stop by that sentence's own length.
"""

import torch
from torch import Tensor

from .model import END, START, Encoded, Translator, length_limits


@torch.no_grad()
def beam_search(model: Translator, source: Tensor, lengths: Tensor, beam: int) -> list[list[int]]:
    """What `model.translate` gives, but from the `beam` likeliest beginnings at each step."""
    sentences, device = len(lengths), source.device
    owner = torch.arange(sentences, device=device).repeat_interleave(beam)  # [B * K]
    encoded, (hidden, cell) = model.encode(source, lengths)
    encoded, state = Encoded(*(part[owner] for part in encoded)), (hidden[:, owner], cell[:, owner])
    allowed = model.allowed_words(source, lengths)[owner]  # [B * K, V]
    limits = length_limits(lengths).to(device)[owner]

    tokens = torch.full((sentences * beam, 1), START, device=device)  # [B * K, T]
    scores = hidden.new_full((sentences * beam,), -torch.inf)  # each row's log-probability
    scores[::beam] = 0  # a sentence's rows start alike, so only one of them counts
    finished = scores.isinf()
    while not finished.all():
        words, state = model.decode(tokens[None, :, -1], encoded, state)
        gains = (words[0] + 1e-30).log().masked_fill(~allowed, -torch.inf)  # [B * K, V]
        # A finished row keeps its score and its place in the running, and only repeats END.
        finished |= tokens.shape[1] > limits
        gains[finished] = -torch.inf
        gains[finished, END] = 0

        best = (scores[:, None] + gains).view(sentences, -1).topk(beam)  # [B, K]
        scores, choice = best.values.flatten(), best.indices.flatten()
        parent = owner * beam + choice // gains.shape[1]
        word = (choice % gains.shape[1]).masked_fill(finished[parent] | scores.isinf(), END)
        tokens = torch.cat([tokens[parent], word[:, None]], dim=1)
        state, finished = (state[0][:, parent], state[1][:, parent]), word == END

    # The best per token wins, or it would be the shortest.
    winners = (scores / (tokens != END).sum(1)).view(sentences, beam).argmax(1)  # [B]
    rows = tokens[owner[::beam] * beam + winners].tolist()
    return [row[1 : row.index(END)] for row in rows]
