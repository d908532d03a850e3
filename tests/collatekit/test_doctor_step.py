"""The doctor passes right scripts, and finds the line of each leak that is planted in them."""

import re
from pathlib import Path

import pytest

from .doctor_runs import examine

QUICK = {"classifier", "a mean over the padded length", "padded targets, step by step"}
QUICK |= {"BatchNorm in training", "packed documents that see each other"}

MEAN = "(x * real).sum(1) / lengths[:, None]"
PEAK = "x.masked_fill(~real, -torch.inf).amax(1)"
LOSS = "F.cross_entropy(logits, labels)"
LOOP = "for tokens, labels in loader:\n"
UNZIP = "    texts, labels = zip(*samples, strict=True)\n"
PADDED = "    return tokens, torch.tensor(labels)"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters())\n"
NEXT_TOKEN = 'F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())'
EACH_TOKEN = 'F.cross_entropy(logits.mT, batch["labels"], reduction="none")'
PREDICTS = {
    OPTIMIZER: "model.eval()\ntorch.set_grad_enabled(False)\n",
    "    loss.backward()\n    optimizer.step()\n    optimizer.zero_grad()\n": "",
}
MASKED_WORDS = {
    "BertForSequenceClassification": "BertForMaskedLM",
    '{**tokenizer(text), "labels": len(text) % 2}': "tokenizer(text)",
    "DataCollatorWithPadding": "DataCollatorForLanguageModeling",
}
TAGS = {
    "BertForSequenceClassification": "BertForTokenClassification",
    "len(text) % 2": "[len(word) % 2 for word in text.split()]",
    "DataCollatorWithPadding": "DataCollatorForTokenClassification",
}
TWO_LOADERS = {
    LOOP: "others = DataLoader(dataset, BATCH_SIZE, collate_fn=collate)\n"
    "extra = nn.Embedding(WORDS, CLASSES, padding_idx=PAD)\n"
    "for (words, _), (tokens, labels) in zip(others, loader):\n",
    "model(tokens)": "model(tokens) + extra(words).sum(1)",
}
EMBEDS = {
    "logits[:, -1].argmax(1)": "(logits * real).sum(1) / real.sum(1)",
    "        print(": "        real = inputs.attention_mask[..., None]\n        print(",
}
GENERATES = {
    "model(**inputs, position_ids=positions).logits": "model.generate(**inputs, max_new_tokens=3)",
    "logits[:, -1].argmax(1)": "tokenizer.batch_decode(logits)",
}
ROUNDED_UP = {PADDED: "    tokens = F.pad(tokens, (0, -tokens.size(1) % 8))\n" + PADDED}
COUNTED_LOOP = "for step, (tokens, labels) in enumerate(loader):\n"
BACKWARD = "    loss.backward()\n"
RANDOM_STREAM = {
    "dataset = Texts()": "class Stream(torch.utils.data.IterableDataset):\n"
    "    def __iter__(self):\n"
    "        return (Texts()[random.randrange(48)] for _ in range(48))\n"
    "dataset = Stream()",
    "shuffle=True, ": "",
}
# No hook sees the model then, but only its layers.
CALLS_FORWARD = {**PREDICTS, "model(tokens)": "model.forward(tokens)"}
MANY_LAYERS = {
    "nn.LayerNorm(WIDTH)": "nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(20))",
    "x = self.norm(x)": "for norm in self.norm: x = norm(x)",
}

# Each is a script, and what is replaced in it.
RIGHT = {
    "classifier": ("classifier.py", {}),
    "translator": ("translator.py", {}),
    "speech": ("speech.py", {}),
    "language model": ("language_model.py", {}),
    "packed documents": ("packed.py", {}),
    "Lightning": ("images.py", {}),
    "Accelerate": ("point_sets.py", {}),
    "Trainer": ("bert.py", {}),
    "Trainer, masked words": ("bert.py", MASKED_WORDS),
    "Trainer, tags": ("bert.py", TAGS),
    "a tokenizer in the loop": ("scoring.py", {}),
    "only predicts": ("classifier.py", PREDICTS),
    "predicts through a method": ("classifier.py", CALLS_FORWARD),
    "Trainer, predicting with labels": ("bert.py", {"trainer.train()": "trainer.predict(dataset)"}),
    "a stream of random samples": ("classifier.py", RANDOM_STREAM),
    "a dataset that draws each sample's size": (
        "classifier.py",
        {"k=3 + index % 17": "k=torch.randint(3, 20, ()).item()"},
    ),
    "augmentation in the dataset": (
        "classifier.py",
        {"torch.tensor(words)": "torch.tensor(words[: random.randint(3, len(words))])"},
    ),
    "words dropped in the collate function": (
        "classifier.py",
        {UNZIP: UNZIP + "    texts = [x.where(torch.rand(len(x)) > 0.1, 1) for x in texts]\n"},
    ),
    "crops in the collate function": (
        "classifier.py",
        {UNZIP: UNZIP + "    texts = [x[random.randint(0, 2) :] for x in texts]\n"},
    ),
    "noise in the collate function": (
        "speech.py",
        {"    return clean,": "    return clean + 0.01 * torch.randn_like(clean),"},
    ),
    "an unseeded split": (
        "classifier.py",
        {
            "torch.manual_seed(0)\n": "",
            "dataset = Texts()": "dataset, _ = torch.utils.data.random_split(Texts(), [40, 8])",
        },
    ),
    "a seed from the clock": (
        "classifier.py",
        {"torch.manual_seed(0)": "import time\ntorch.manual_seed(time.time_ns())"},
    ),
    "a collate function that sorts": (
        "classifier.py",
        {UNZIP: "    samples.sort(key=lambda sample: -len(sample[0]))\n" + UNZIP},
    ),
    "BatchNorm on pooled features": (
        "classifier.py",
        {"nn.Dropout(0.3)": "nn.BatchNorm1d(3 * WIDTH)"},
    ),
    "BatchNorm on the real positions": (
        "classifier.py",
        {
            "nn.LayerNorm(WIDTH)": "nn.BatchNorm1d(WIDTH)",
            "self.norm(x)": "torch.zeros_like(x).masked_scatter(real, self.norm(x[mask]))",
        },
    ),
    "masked(model)": ("masked_images.py", {}),
    "a hard-coded batch size": ("classifier.py", {"arange(len(x))": "arange(BATCH_SIZE)"}),
    "gradient accumulation": (
        "classifier.py",
        {LOOP: COUNTED_LOOP, BACKWARD: "    (loss / 2).backward()\n    if step % 2: continue\n"},
    ),
    "a pass for statistics": (
        "classifier.py",
        {
            LOOP: "counts = sum(labels.bincount(minlength=CLASSES) for _, labels in loader)\n"
            + LOOP,
            LOSS: "F.cross_entropy(logits, labels, weight=1 / (1 + counts))",
        },
    ),
    "a loss that is masked by hand": (
        "language_model.py",
        {NEXT_TOKEN: f'{EACH_TOKEN}.sum() / (batch["labels"] != -100).sum()'},
    ),
    "two loaders at once": ("classifier.py", TWO_LOADERS),
    "pooling after a model that only predicts": ("scoring.py", EMBEDS),
    "generation": ("scoring.py", GENERATES),
    "padding to a multiple of 8": ("classifier.py", ROUNDED_UP),
    "one backward for several batches": (
        "classifier.py",
        {
            LOOP: "total = 0\n" + COUNTED_LOOP,
            BACKWARD: "    total += loss\n    if step < 2: continue\n    total.backward()\n",
        },
    ),
    "a look at one batch first": (
        "classifier.py",
        {OPTIMIZER: "print(model(next(iter(loader))[0]).shape)\n" + OPTIMIZER},
    ),
    "workers": ("speech.py", {"shuffle=True": "shuffle=True, num_workers=1"}),
}

# Each is a script, what is replaced in it, a part of the line to blame, and words of the advice.
LEAKS = {
    "a mean over the padded length": (
        "classifier.py",
        {MEAN: "x.mean(1)"},
        "x.mean(1)",
        "averages over the padding",
    ),
    "a count of the padded length": (
        "classifier.py",
        {"/ lengths[:, None]": "/ x.size(1)"},
        "/ x.size(1)",
        "each sample's own length",
    ),
    "a max": ("classifier.py", {PEAK: "x.amax(1)"}, "x.amax(1)", "this max"),
    "a convolution": (
        "classifier.py",
        {"(tokens) * real": "(tokens)"},
        "self.conv(",
        "before every convolution",
    ),
    "a GroupNorm": (
        "classifier.py",
        {"nn.LayerNorm(WIDTH)": "nn.GroupNorm(2, WIDTH)", "self.norm(x)": "self.norm(x.mT).mT"},
        "self.norm(",
        "This norm takes its statistics",
    ),
    "attention without a mask": (
        "classifier.py",
        {", key_padding_mask=~mask": ""},
        "self.attention(",
        "key_padding_mask=~mask",
    ),
    "an inverted mask": (
        "classifier.py",
        {"key_padding_mask=~mask": "key_padding_mask=mask & ~mask.all(1, True)"},
        "self.attention(",
        "key_padding_mask=~mask",
    ),
    "a backward RNN": (
        "classifier.py",
        {"self.both_ways(x, lengths)": "self.lstm(x)[0]"},
        "self.lstm(x)",
        "backward direction",
    ),
    "the last step": (
        "classifier.py",
        {"x[torch.arange(len(x)), lengths - 1]": "x[:, -1]"},
        "x[:, -1]",
        "lengths - 1",
    ),
    "a missing batch_first": (
        "classifier.py",
        {"GRU(WIDTH, WIDTH, batch_first=True)": "GRU(WIDTH, WIDTH)"},
        "self.gru(",
        "batch_first=True",
    ),
    "a pad id that the model doesn't expect": (
        "classifier.py",
        {"padding_value=PAD": "padding_value=1"},
        "self.conv(",
        "padded with id 1, but the model takes 0",
    ),
    "a sort that isn't undone": (
        "classifier.py",
        {
            "model(tokens)": "model(tokens[(tokens != PAD).sum(1).argsort(descending=True)])",
            "index % CLASSES": "int(index % 17 == 9)",
        },
        LOSS,
        "Undo any sort",
    ),
    "a mean, in a script that only predicts": (
        "classifier.py",
        {**PREDICTS, MEAN: "x.mean(1)"},
        "x.mean(1)",
        "averages over the padding",
    ),
    "a mean behind many layers, in a method that predicts": (
        "classifier.py",
        {**CALLS_FORWARD, **MANY_LAYERS, MEAN: "x.mean(1)"},
        "x.mean(1)",
        "averages over the padding",
    ),
    "an RNN's last state, in a method that predicts": (
        "classifier.py",
        {
            **CALLS_FORWARD,
            "x, _ = self.gru(x)": "x, state = self.gru(x)",
            "x[torch.arange(len(x)), lengths - 1]": "state[0]",
        },
        "self.gru(",
        "last state comes after the padding",
    ),
    "an RNN's last state": (
        "translator.py",
        {
            "packed, state =": "memory, state =",
            "pack_padded_sequence(embedded, (source != PAD).sum(0))": "embedded",
            "        memory, _ = pad_packed_sequence(packed)\n": "",
        },
        "self.gru(",
        "last state comes after the padding",
    ),
    "a softmax without a mask, step by step": (
        "translator.py",
        {".masked_fill(~mask, -torch.inf)": ""},
        "scores.softmax(0)",
        "Mask the padded keys",
    ),
    "padded targets, step by step": (
        "translator.py",
        {"ignore_index=PAD, ": ""},
        "F.cross_entropy(",
        "counts the padded labels",
    ),
    "a loss divided by the padded count": (
        "translator.py",
        {"(target != PAD).sum()": "target.numel()"},
        "target.numel()",
        "number of real targets",
    ),
    "BatchNorm in training": (
        "speech.py",
        {"= MaskedBatchNorm()": "= nn.BatchNorm1d(WIDTH)", "self.norm(x, mask)": "self.norm(x)"},
        "self.norm(x)",
        "BatchNorm takes its statistics from the padding",
    ),
    "a hand-written BatchNorm that forgets its mask": (
        "speech.py",
        {"((x - mean) * mask).square()": "(x - mean).square()"},
        "variance =",
        "BatchNorm takes its statistics from the padding",
    ),
    "an InstanceNorm": (
        "speech.py",
        {"self.norm(x, mask)": "F.instance_norm(x)"},
        "F.instance_norm(",
        "This norm takes its statistics",
    ),
    "a second convolution, under autocast": (
        "speech.py",
        {"F.gelu(x) * mask": "F.gelu(x)"},
        "self.second(",
        "before every convolution",
    ),
    "CTC with the padded length": (
        "speech.py",
        {"texts, lengths, text_lengths)": "texts, lengths * 0 + len(scores), text_lengths)"},
        "F.ctc_loss(",
        "real input and target length",
    ),
    "a regression loss on padded frames": (
        "speech.py",
        {"(errors * mask).sum() / mask.sum()": "F.l1_loss(denoised, clean)"},
        "F.l1_loss(",
        "counts the padded targets",
    ),
    "left padding without positions": (
        "language_model.py",
        {"(mask.cumsum(1) - 1).clamp(min=0)": "torch.arange(mask.size(1))"},
        "self.positions(",
        "positions here count the padding",
    ),
    "a row with every key masked": (
        "language_model.py",
        {"torch.finfo(scores.dtype).min": "-torch.inf"},
        "scores.softmax(2)",
        "every key masked",
    ),
    "labels padded with 0": (
        "language_model.py",
        {"-100": "0"},
        "F.cross_entropy(",
        "padded with 0, and ignore_index is -100",
    ),
    "a mean of losses that are zero on the padding": (
        "language_model.py",
        {NEXT_TOKEN: f"{EACH_TOKEN}.mean()"},
        ".mean()",
        "mask.sum()",
    ),
    "packed documents that see each other": (
        "packed.py",
        {"attn_mask=allowed": "is_causal=True"},
        "is_causal=True",
        "block-diagonal mask",
    ),
    "packed positions that don't restart": (
        "packed.py",
        {"self.positions(positions)": "self.positions(torch.arange(len(tokens)))"},
        "self.positions(",
        "positions that restart",
    ),
    "a convolution, under Lightning": (
        "images.py",
        {"self.second(x * mask)": "self.second(x)"},
        "self.second(",
        "before every convolution",
    ),
    "average pooling, under Lightning": (
        "images.py",
        {"(x * mask).sum((2, 3)) / mask.sum((2, 3))": "F.adaptive_avg_pool2d(x, 1).flatten(1)"},
        "adaptive_avg_pool2d",
        "averages over the padding",
    ),
    "a sum in a frozen teacher, under Accelerate": (
        "point_sets.py",
        {"(self.point(points) * mask)": "self.point(points)"},
        "total =",
        "adds up the padding",
    ),
    "a set's centre, under Accelerate": (
        "point_sets.py",
        {"points.sum(1, keepdim=True) / mask.sum(1, keepdim=True)": "points.mean(1, keepdim=True)"},
        "centre =",
        "averages over the padding",
    ),
    "a max over a set, under Accelerate": (
        "point_sets.py",
        {".masked_fill(~mask, -1e9)": ""},
        "features.max(1)",
        "this max",
    ),
    "no attention mask, under Trainer": (
        "bert.py",
        {
            "tokenizer(text)": "tokenizer(text, return_attention_mask=False)",
            "transformers.DataCollatorWithPadding(tokenizer)": "lambda rows: tokenizer.pad("
            'rows, return_attention_mask=False, return_tensors="pt")',
        },
        "trainer.train()",
        "attention_mask, pass it",
    ),
    "tags padded with 0, under Trainer": (
        "bert.py",
        {**TAGS, "(tokenizer)": "(tokenizer, label_pad_token_id=0)"},
        "trainer.train()",
        "counts the padded labels",
    ),
    "left padding for masked words, under Trainer": (
        "bert.py",
        {**MASKED_WORDS, "collator =": 'tokenizer.padding_side = "left"\ncollator ='},
        "trainer.train()",
        "positions here count the padding",
    ),
    "a mean over the first of two loaders": (
        "classifier.py",
        {**TWO_LOADERS, "(words).sum(1)": "(words).mean(1)"},
        "extra(words)",
        "averages over the padding",
    ),
    "a convolution, with padding to a multiple of 8": (
        "classifier.py",
        {**ROUNDED_UP, "(tokens) * real": "(tokens)"},
        "self.conv(",
        "before every convolution",
    ),
    "a mean after a model that only predicts": (
        "scoring.py",
        {"logits[:, -1].argmax(1)": "logits.mean(1).tolist()"},
        "logits.mean(1)",
        "averages over the padding",
    ),
    "generation after right padding": (
        "scoring.py",
        {**GENERATES, '"left"': '"right"'},
        "model.generate(",
        "falls on the padding",
    ),
    "left padding by a tokenizer in the loop": (
        "scoring.py",
        {", position_ids=positions": ""},
        "model(**inputs)",
        "positions here count the padding",
    ),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cases(table):
    return [
        pytest.param(*case, id=name, marks=() if name in QUICK else pytest.mark.slow)
        for name, case in table.items()
    ]


@pytest.mark.parametrize(("script", "edits"), cases(RIGHT))
def test_a_right_script_passes(script, edits):
    code, report = examine(script, edits)
    assert code == 0, report
    assert report.endswith("No problems.\n")
    assert "collate_fn =" not in report


@pytest.mark.parametrize(("script", "edits", "culprit", "advice"), cases(LEAKS))
def test_a_planted_leak_is_found_on_its_line(script, edits, culprit, advice):
    code, report = examine(script, edits)
    assert code == 1, report
    lines = Path("train.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if culprit in line]
    blamed = re.findall(r"^  (?:It is called from )?train\.py:(\d+), in ", report, re.MULTILINE)
    assert blamed == [str(number)], report
    assert advice in report
    assert "No problems" not in report


@pytest.mark.slow
def test_a_contrastive_loss_is_said_to_cross_the_batch_by_design():
    loss = "F.cross_entropy(logits @ logits.T, torch.arange(len(logits)))"
    code, report = examine("classifier.py", {LOSS: loss})
    assert code == 0, report
    assert "Loss: it crosses the batch by design" in report


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "size"), [("train", ""), ("eval", r" by [\d.]+%")])
def test_no_size_is_given_that_rests_on_a_stack_of_fixed_statistics(mode, size):
    edits = {
        "nn.LayerNorm(WIDTH)": "nn.Sequential(nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH))",
        "self.norm(x)": "self.norm(x.mT).mT",
        "Classifier()": f"Classifier().{mode}()",
        MEAN: "x.mean(1)",
    }
    code, report = examine("classifier.py", edits)
    assert code == 1, report
    assert re.search(f"moves{size} beside", report), report
    assert ("moves BatchNorm's statistics by" in report) == (mode == "train")
