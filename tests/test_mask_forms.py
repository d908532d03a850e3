"""Each form in docs/masks.md gives the short sample what it gives alone."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

from collatekit import Pack, Pad

LONG, SHORT = torch.randn(7, 4, generator=torch.Generator().manual_seed(0)).split([5, 2])
X = Pad()([LONG, SHORT])
P = Pack()([[1, 2, 3], [2]])


def test_a_decoder_takes_two_inverted_masks():
    decoder = nn.TransformerDecoderLayer(4, 2, 8, dropout=0, batch_first=True)
    decoded = decoder(X.data, X.data, tgt_key_padding_mask=~X.mask, memory_key_padding_mask=~X.mask)
    assert_close(decoded[1, :2], decoder(SHORT, SHORT))


def test_multihead_attention_takes_the_inverted_mask():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    attended, _ = attention(X.data, X.data, X.data, key_padding_mask=~X.mask)
    assert_close(attended[1, :2], attention(SHORT, SHORT, SHORT)[0])


def test_scaled_dot_product_attention_takes_the_mask_itself():
    heads = X.data[:, None]
    attended = F.scaled_dot_product_attention(heads, heads, heads, X.mask[:, None, None])
    assert_close(attended[1, 0, :2], F.scaled_dot_product_attention(SHORT, SHORT, SHORT))


def test_an_rnn_takes_lengths():
    gru = nn.GRU(4, 3)
    _, state = gru(pack_padded_sequence(X.data, X.lengths, batch_first=True, enforce_sorted=False))
    assert_close(state[:, 1], gru(SHORT)[1])


def test_cross_entropy_takes_padded_labels():
    labels = Pad(-100)([[0] * 5, [1, 0]])
    losses = F.cross_entropy(X.data.mT, labels.data, reduction="none").sum(1)
    assert_close(losses[1], F.cross_entropy(SHORT, torch.tensor([1, 0]), reduction="sum"))


def test_ctc_loss_takes_both_lengths():
    steps = X.data.log_softmax(2).transpose(0, 1)
    losses = F.ctc_loss(steps, P.values, X.lengths, P.lengths, reduction="none")
    alone = F.ctc_loss(SHORT.log_softmax(1), torch.tensor([2]), [2], [1], reduction="sum")
    assert_close(losses[1], alone)


def test_an_embedding_bag_takes_offsets():
    bag = nn.EmbeddingBag(4, 3, include_last_offset=True)
    assert_close(bag(P.values, P.offsets)[1], bag.weight[2])
