"""Train a tiny BERT on synthetic sentences with transformers' Trainer."""

import transformers
from words import SENTENCES, WORDS, tokenizer

config = transformers.BertConfig(
    vocab_size=len(WORDS),
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
)
model = transformers.BertForSequenceClassification(config)
dataset = [{**tokenizer(text), "labels": len(text) % 2} for text in SENTENCES]
collator = transformers.DataCollatorWithPadding(tokenizer)
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=2, use_cpu=True
)
trainer = transformers.Trainer(model, arguments, collator, dataset)
trainer.train()
trainer.save_model()
