"""Score synthetic sentences with a tiny GPT-2. It only predicts, and pads inside its loop."""

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel
from words import SENTENCES, WORDS, tokenizer

config = GPT2Config(vocab_size=len(WORDS), n_embd=16, n_layer=1, n_head=2, n_positions=32)
model = GPT2LMHeadModel(config).eval()
with torch.inference_mode():
    for texts in DataLoader(SENTENCES, 4):
        inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
        positions = (inputs.attention_mask.cumsum(1) - 1).clamp(min=0)
        logits = model(**inputs, position_ids=positions).logits
        print(logits[:, -1].argmax(1))
