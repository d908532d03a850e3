"""The details of collate.py and model.py, which the lesson doesn't go into."""

import pytest
import torch
from torch.utils.data import DataLoader

from seq2seq_translation.collate import Collater
from seq2seq_translation.model import PAD
from tests.helpers import run_pasted


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory'")
def test_the_collater_works_with_the_questions_loader_settings():
    sentences = [torch.randint(4, 30, (1, 1 + index % 9)) for index in range(70)]
    dataset = [{"input": sentence, "output": sentence} for sentence in sentences]
    settings = {"num_workers": 4, "pin_memory": True, "drop_last": True}
    batches = list(DataLoader(dataset, batch_size=16, collate_fn=Collater(PAD), **settings))
    columns = [column for batch in batches for column in batch["input"].T]
    assert [c[c != PAD].tolist() for c in columns] == [s[0].tolist() for s in sentences[:64]]


def test_collate_and_model_train_when_pasted_into_an_empty_folder(tmp_path):
    program = """
import torch
from collate import Collater
from model import PAD, Translator, token_losses
torch.manual_seed(0)
rows = [torch.randint(4, 20, (1, n)) for n in (2, 5, 3, 7)]
data = [{"input": row, "output": row.flip(1)} for row in rows]
model, losses = Translator(20, size=16, dropout=0), []
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for batch in torch.utils.data.DataLoader(data * 20, 4, collate_fn=Collater(PAD)):
    words = model(batch["input"], batch["input_lengths"], batch["output"][:-1])
    loss = token_losses(words, batch["output"][1:], batch["output_lengths"] - 1).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
print(losses)
"""
    history = run_pasted("seq2seq_translation", tmp_path, program)
    assert history[-1] < history[0] / 2
