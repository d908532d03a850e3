"""Synthetic sentences, and a tokenizer for them."""

import random

import tokenizers
from transformers import PreTrainedTokenizerFast

WORDS = ["[PAD]", "[MASK]", "[UNK]", *(f"w{number}" for number in range(37))]
SENTENCES = [" ".join(random.choices(WORDS[3:], k=length)) for length in [*range(4, 24)] * 2]

_model = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]")
_backend = tokenizers.Tokenizer(_model)
_backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=_backend, pad_token="[PAD]", mask_token="[MASK]"
)
