"""A report gives a line with `masked` only if that cures the leak, and the line works if pasted."""

import math
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from collatekit import Pad, check_invariance, masked

from ..helpers import ROOT
from .doctor_runs import IMPORTS, doctor, examine
from .test_doctor_step import GENERATES, LOOP, LOSS, MEAN, PREDICTS, TAGS

TEXTS = [torch.tensor(ids) for ids in ([5, 6, 7, 8, 2], [9, 4], [3, 1, 5])]


class Mean(nn.Module):
    """It ignores whatever else it is given."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, ids, sizes=None, extra=None):
        return self.embedding(ids).mean(1)


class Root(Mean):
    def forward(self, ids):
        return self.embedding(ids).sum(1) / math.sqrt(ids.size(1))


class InADict(Mean):
    def forward(self, batch):
        return self.embedding(batch["ids"]).mean(1)


class Scorer(Mean):
    def score(self, load):
        return self(load())


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = nn.ModuleList([Mean(), Mean()])


def padded(samples, value=0, side="right"):
    return pad_sequence(samples, batch_first=True, padding_value=value, padding_side=side)


def lengths(samples):
    return [len(sample) for sample in samples]


def mask(samples, side="right"):
    return padded([torch.ones(len(sample), dtype=torch.bool) for sample in samples], side=side)


def spread(net, batch):
    return net(*batch)


def ending(model, samples, collate, forward=spread):
    """The lines of the report that are about `masked`."""
    report = check_invariance(model, samples, collate, forward=forward)
    assert report.checked
    assert not report.ok
    return re.search(r"^masked.*", report.message, re.MULTILINE | re.DOTALL)[0].splitlines()


@pytest.mark.parametrize(
    ("collate", "masks"),
    [
        (lambda s: [padded(s)], {"ids": 0}),
        (lambda s: [padded(s, side="left")], {"ids": 0}),
        (lambda s: [padded(s, 5), lengths(s)], {"ids": "sizes"}),
        (lambda s: [padded(s), torch.tensor(lengths(s))], {"ids": "sizes"}),
        (lambda s: [padded(s, 5, "left"), mask(s, "left")], {"ids": "sizes"}),
        (lambda s: [padded(s), ~mask(s)], {"ids": 0, "sizes": "ids"}),
        (lambda s: [padded(s), torch.ones(len(s), dtype=torch.long)], {"ids": 0}),
        (lambda s: [padded(s), mask(s), 0 * padded(s)], {"ids": "sizes", "extra": "sizes"}),
        (lambda s: [padded(s), mask(s), torch.ones(len(s), 5)], {"ids": "sizes", "extra": None}),
        (
            lambda s: [padded(s), mask(s), padded([x[1:] for x in s], -100)],
            {"ids": "sizes", "extra": -100},
        ),
    ],
)
def test_the_report_names_what_tells_the_sizes(collate, masks):
    model = Mean()
    line = f"  model = masked(model, masks={masks})".replace("'", '"')
    assert ending(model, TEXTS, collate)[1:] == ["  from collatekit import masked", line]
    together = masked(model, masks=masks)(*collate(TEXTS))
    torch.testing.assert_close(together, torch.cat([model(text[None]) for text in TEXTS]))


def test_images_of_one_height_are_cured_by_their_mask():
    class Net(nn.Conv2d):
        def forward(self, pixels, pixel_mask):
            return super().forward(pixels).mean((2, 3))

    def collate(samples):
        batch = Pad(dims=(1, 2))(samples)
        return batch.data, batch.mask

    images = [torch.rand(3, 5, 9), torch.rand(3, 5, 4)]
    assert ending(Net(3, 2, 3), images, collate)[-1].endswith('masks={"pixels": "pixel_mask"})')


def test_a_key_of_a_dict_is_named_with_its_argument():
    lines = ending(InADict(), TEXTS, lambda s: {"ids": padded(s), "n": lengths(s)}, forward=None)
    assert lines[-1].endswith('masks={"batch.ids": "batch.n"})')


def test_the_line_has_the_alone_that_gets_past_a_refusal():
    lines = ending(Root(), TEXTS, lambda s: [padded(s)])
    assert lines[-1] == '  model = masked(model, masks={"ids": 0}, alone="")'


def test_each_part_that_leaks_gets_a_line_and_is_put_back():
    pair = Pair()
    towers = list(pair.towers)
    lines = ending(pair, TEXTS, padded, lambda net, ids: [tower(ids) for tower in net.towers])
    assert lines[2:] == [
        '  pair.towers[0] = masked(pair.towers[0], masks={"ids": 0})',
        '  pair.towers[1] = masked(pair.towers[1], masks={"ids": 0})',
    ]
    assert [id(tower) for tower in pair.towers] == list(map(id, towers))


def test_a_padded_batch_needs_no_masks():
    gru, samples = nn.GRU(4, 3, batch_first=True), [torch.randn(n, 4) for n in (5, 2, 7)]
    assert ending(gru, samples, Pad(), lambda net, x: net(x.data)[1])[2:] == [
        "  gru = masked(gru)",
        "Then give it each Padded whole, in place of its .data.",
    ]


@pytest.mark.parametrize(
    ("model", "collate", "forward", "why"),
    [
        (Mean(), lambda s: [padded(s, 7)], spread, "padded with 7, which is a real value too"),
        (
            Mean(),
            lambda s: [padded(s, 4)],
            spread,
            "wasn't tried, since no argument tells the size",
        ),
        (nn.Embedding(10, 4), padded, lambda net, x: net(x).mean(1), "outside any call of a model"),
        (nn.GRU(1, 3), pad_sequence, lambda net, x: net(x[..., None] / 2)[1], "batch in dim 0"),
        (
            Mean(),
            padded,
            lambda net, x: net(x) / x.size(1),
            r"masked\(model, .*\) was tried, and doesn't cure it. A difference remains at .*size",
        ),
        (Mean(), lambda s: [padded(s, 5, "left"), lengths(s)], spread, "doesn't cure it"),
        (Scorer(), padded, lambda net, x: net.score(lambda: x), r"score\(\) gets no tensor"),
    ],
)
def test_one_line_says_why_there_is_nothing_to_paste(model, collate, forward, why):
    [line] = ending(model, TEXTS, collate, forward)
    assert re.search(why, line)


def test_a_method_that_runs_masked_is_not_taken_for_a_refusal():
    class Encoder(Mean):
        def encode(self, ids):
            return self.embedding(ids).mean(1)

    model = masked(Encoder(), masks={"ids": 0})
    with pytest.raises(NotImplementedError, match="a method that runs masked can't be examined"):
        check_invariance(model, TEXTS, padded, forward=lambda net, ids: net.encode(ids))


def test_the_manual_shows_the_real_report(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/invariance.md").read_text("utf-8")
    program, shown = re.findall(r"```(?:python|text)\n(.*?)```", page, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    Path("tagger.py").write_text(program)
    runpy.run_path(str(tmp_path / "tagger.py"))
    assert capsys.readouterr().out == shown


# The doctor

MAKES_IT = "model = Classifier()\n"
LEAKY = {MEAN: "x.mean(1)"}
TEACHER = {
    MAKES_IT: MAKES_IT + "teacher = Classifier().requires_grad_(False)\n",
    LOSS: "F.mse_loss(logits, teacher(tokens))",
}
PLAIN_MASK = {  # [B, H, W]
    "return pixels, mask,": "return pixels, mask[:, 0],",
    "        x = self.first(": "        mask = mask[:, None]\n        x = self.first(",
    "self.second(x * mask)": "self.second(x)",
    "lightning.Trainer(": "system = Classifier()\nlightning.Trainer(",
    "fit(Classifier(),": "fit(system,",
}
IN_A_DICT = {
    "return pixels, mask,": "return dict(pixels=pixels, mask=mask[:, 0], labels=",
    "label in samples])": "label in samples]))",
    "labels = batch\n        loss": "labels = batch.values()\n        loss",
    "labels = batch\n        self.log": "labels = batch.values()\n        self.log",
}
A_PART = {
    "class Classifier(lightning.LightningModule):": "class Net(nn.Module):",
    "    def training_step(": "class Classifier(lightning.LightningModule):\n"
    "    def __init__(self):\n"
    "        super().__init__()\n"
    "        self.net = Net()\n"
    "    def training_step(",
    "F.cross_entropy(self(": "F.cross_entropy(self.net(",
    "(self(pixels, mask).argmax": "(self.net(pixels, mask).argmax",
}
ON_THE_LEFT = {"collator =": 'tokenizer.padding_side = "left"\ncollator ='}
NO_MASK = {
    "tokenizer(text)": "tokenizer(text, return_attention_mask=False)",
    "transformers.DataCollatorWithPadding(tokenizer)": "lambda rows: tokenizer.pad("
    'rows, return_attention_mask=False, return_tensors="pt")',
}

# Each is a script, what is replaced in it, and a part of what to paste.
CURED = {
    "a pad id": ("classifier.py", LEAKY, 'model = masked(model, masks={"tokens": 0})'),
    "only predicts": ("classifier.py", LEAKY | PREDICTS, '{"tokens": 0}'),
    "a look at one batch first": (
        "classifier.py",
        LEAKY | {LOOP: "model(next(iter(loader))[0])\n" + LOOP},
        '{"tokens": 0}',
    ),
    "a teacher too": ("classifier.py", LEAKY | TEACHER, "teacher = masked(teacher, "),
    "a deep model": (
        "classifier.py",
        LEAKY
        | {"x = self.norm(x)": "for _ in range(200):\n            x = x + self.norm(x) / 200"},
        '{"tokens": 0}',
    ),
    "a refusal": (
        "classifier.py",
        {"/ lengths[:, None]": "/ float(x.size(1))"},
        'masks={"tokens": 0}, alone="")',
    ),
    "BatchNorm in training": (
        "speech.py",
        {
            "= MaskedBatchNorm()": "= nn.BatchNorm1d(WIDTH)",
            "self.norm(x, mask)": "self.norm(x)",
            "noisy, mask):": "noisy, mask, lengths):",
            "(clean), mask)": "(clean), mask, lengths)",
        },
        '{"noisy": "mask"}',
    ),
    "images, under Lightning": ("images.py", PLAIN_MASK, 'system, masks={"pixels": "mask"}'),
    "a part, under Lightning": ("images.py", PLAIN_MASK | IN_A_DICT | A_PART, "system.net = "),
    "no mask, under Trainer": ("bert.py", NO_MASK, '{"input_ids": 0'),
    "tags on the left, under Trainer": (
        "bert.py",
        TAGS | ON_THE_LEFT,
        '"labels": "attention_mask"',
    ),
    "left padding, to predict": (
        "scoring.py",
        {", position_ids=positions": ""},
        '{"input_ids": "attention_mask"}',
    ),
}
NOT_CURED = {
    "a pad id that other samples hold": (
        "classifier.py",
        LEAKY | {"words = ": "words = [PAD] * (index % 17 == 0) + "},
        'wasn\'t tried, since "tokens" is padded with 0, which is a real value too',
    ),
    "a second leak behind the model": (
        "classifier.py",
        LEAKY | {"logits = model(tokens)": "logits = model(tokens) / tokens.size(1)"},
        "doesn't cure it. A difference remains at train.py:",
    ),
    "a method that gets the same names": (
        "images.py",
        PLAIN_MASK | IN_A_DICT,
        "it would take over training_step() too",
    ),
    "generation": ("scoring.py", GENERATES | {'"left"': '"right"'}, "wasn't tried"),
    "a norm by hand, across the batch": (
        "speech.py",
        {
            "((x - mean) * mask).square()": "(x - mean).square()",
            "noisy, mask):": "noisy, mask, lengths):",
            "(clean), mask)": "(clean), mask, lengths)",
        },
        "was tried, and doesn't cure it",
    ),
    "a loss": ("language_model.py", {"-100": "0"}, "wasn't tried, since the loss lies outside"),
    "a time-major batch": (
        "translator.py",
        {".masked_fill(~mask, -torch.inf)": ""},
        "wasn't tried, since it needs the batch in dim 0",
    ),
    "BatchNorm beside a refusal": (
        "classifier.py",
        {
            "/ lengths[:, None]": "/ float(x.size(1))",
            "nn.Dropout(0.3)": "nn.BatchNorm1d(3 * WIDTH)",
        },
        "doesn't cure it. It refuses",
    ),
}


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def paste(report):
    """Put each of the report's lines into train.py, after the line that makes its model."""
    imports, *lines = map(str.strip, report.partition("Paste this")[2].splitlines()[1:])
    text = Path("train.py").read_text()
    for line in lines:
        variable = re.match(r"\w+", line)[0]
        making = re.search(rf"^( *){variable} = .*\n", text, re.MULTILINE)
        pasted = f"{making[1]}{imports}\n{making[1]}{line}\n"
        text = text[: making.end()] + pasted + text[making.end() :]
    Path("train.py").write_text(text)


@pytest.mark.slow
@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize(("script", "edits", "line"), CURED.values(), ids=CURED)
def test_the_doctors_line_mends_the_script_when_pasted(script, edits, line):
    code, report = examine(script, edits)
    assert code == 1
    assert line in report.partition("Paste this")[2], report
    paste(report)
    code, report = doctor("--", "train.py", imports=IMPORTS.get(script, []))
    assert code == 0, report


@pytest.mark.slow
@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize(("script", "edits", "why"), NOT_CURED.values(), ids=NOT_CURED)
def test_the_doctor_says_why_there_is_nothing_to_paste(script, edits, why):
    code, report = examine(script, edits)
    assert code == 1
    assert why in report.splitlines()[-1], report
    assert "Paste" not in report
