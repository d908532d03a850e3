"""What the doctor does with a script besides finding leaks, and what it says it can't check."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.data import default_collate

from collatekit.doctor.choosing import Pair

from ..helpers import EXAMPLES, ROOT
from .doctor_runs import doctor, examine, write_script

slow = pytest.mark.slow

SEED = "torch.manual_seed(0)\n"
MODEL = "model = Classifier()\n"
LENGTH = "3 + index % 17"
PADDED = "    return tokens, torch.tensor(labels)"
SAMPLE = "        words = random"
NO_COLLATE = {", collate_fn=collate": ""}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """A file that outlasts the runs, since the doctor leaves torch's download cache writable."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    (tmp_path / "torch/hub").mkdir(parents=True)
    return tmp_path / "torch/hub/notes"


def noting(notes, text):
    return f"open({str(notes)!r}, 'a').write({text!r})\n"


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_nothing_runs_after_the_first_backward_and_no_file_changes(notes, capsys):
    edits = {
        MODEL: MODEL + 'torch.save(model.state_dict(), "model.pt")\nopen("log", "w")\n',
        "    loss.backward()\n": f"    {noting(notes, 'before ')}"
        "    try:\n        loss.backward()\n"
        f"    finally:\n        {noting(notes, 'after ')}",
    }
    write_script("classifier.py", edits)
    Path("model.pt").write_text("precious")
    before = files()
    assert doctor("--", "train.py")[0] == 0
    assert notes.read_text().split() == ["before"] * 3
    assert files() == before

    notice, *progress = capsys.readouterr().err.splitlines()
    assert "the set-up of train.py will run several times" in notice
    assert [line[:13] for line in progress] == [f"doctor: run {run}" for run in (1, 2, 3, 4)]


def test_a_script_that_spawns_processes_is_refused(capsys):
    spawn = "torch.multiprocessing.spawn(print, nprocs=2)\n"
    assert examine("classifier.py", {SEED: spawn}) == (2, "")
    assert re.search(r"train.py:\d+ starts a process of its own.*Fix: ", capsys.readouterr().err)


UNCHECKED = {
    "a fixed width": (
        {PADDED: "    tokens = F.pad(tokens, (0, 32 - tokens.size(1)))\n" + PADDED},
        "pads or cuts every sample to a fixed width",
    ),
    "a fixed width for one field of two": (
        {
            PADDED: "    wide = F.pad(tokens, (0, 32 - tokens.size(1)))\n" + PADDED + ", wide",
            "for tokens, labels in": "for tokens, labels, wide in",
            "model(tokens)": "model(tokens) + model.embedding(wide).mean(1)[:, :CLASSES]",
        },
        "to a fixed width",
    ),
    "a fixed width in the step": (
        {
            "model(tokens)": "model.embedding(F.pad(tokens, (0, 32 - tokens.size(1)))).mean(1)",
        },
        "a fixed width",
    ),
    "frames of a fixed width, beside a field that varies": (
        {
            PADDED: "    waves = [x.repeat(8).float() for x in texts]\n"
            "    frames = torch.stack([F.pad(x, (0, 160 - len(x))).view(40, 4) for x in waves])\n"
            f"{PADDED}, frames",
            "for tokens, labels in": "for tokens, labels, frames in",
            "model(tokens)": "model(tokens) * frames.mean(1)[:, :CLASSES] / 50",
        },
        "item 2, which the collate function pads to a fixed width",
    ),
    "a second model with a later backward()": (
        {
            MODEL: MODEL + "critic = Classifier()\nother = torch.optim.Adam(critic.parameters())\n",
            "zero_grad()\n": "zero_grad()\n    critic(tokens).sum().backward()\n    other.step()\n",
        },
        "the parameters of the optimizer from train.py:65.",
    ),
    "a failure between an evaluation and the training": (
        {MODEL: MODEL + "predictions = [model(x) for x, _ in loader]\nexit(3)\n"},
        "may train at train.py:66.\nModel and loss: not checked",
    ),
    "features that pass through NumPy": (
        {"model(tokens)": "nn.Linear(3, 3)(torch.tensor(model(tokens).detach().numpy()))"},
        "If values pass through .numpy()",
    ),
    "samples of one size": ({LENGTH: "7"}, "the samples all have one size"),
    "a compiled model": ({MODEL: "model = torch.compile(Classifier())\n"}, "the compiled model"),
    "a model compiled in place": ({MODEL: MODEL + "model.compile()\n"}, "the compiled model"),
    "several processes": (
        {"    logits =": "    torch.distributed.init_process_group(world_size=2)\n    logits ="},
        "waits for a group of 2 processes",
    ),
    "other weights in each run": (
        {MODEL: MODEL + "import os\nmodel.conv.weight.data += os.getpid() % 1000 / 1000\n"},
        "other weights each time",
    ),
    "a loader that doesn't batch": (
        {"dataset, BATCH_SIZE, shuffle=True, collate_fn=collate": "[collate([dataset[0]])], None"},
        "batch_size=None",
    ),
    "a mean in NumPy": (
        {"self.norm(x)": "x - torch.from_numpy(x.detach().numpy().mean(1, keepdims=True))"},
        "come from NumPy or TorchScript.\nLoss: not checked",
    ),
    "no step": ({"    loss.backward()\n    optimizer.step()\n": ""}, "without a backward()"),
}


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        pytest.param(*case, id=name, marks=() if name == "a fixed width" else slow)
        for name, case in UNCHECKED.items()
    ],
)
def test_what_cannot_be_checked_is_never_passed(edits, reason):
    code, report = examine("classifier.py", edits)
    assert code == 2, report
    assert "not checked" in report.lower()
    assert reason in report
    assert "No problems" not in report


def test_a_set_up_that_fails_the_second_time_is_not_checked(notes):
    once = f"import os\nif os.path.exists({str(notes)!r}):\n    print('It exists.')\n    exit(3)\n"
    code, report = examine("classifier.py", {SEED: once + noting(notes, "")})
    assert code == 2
    assert "not checked, because the script's set-up doesn't work a second time" in report
    assert "  | It exists.\n" in report


@slow
def test_a_later_run_that_fails_shows_its_error_and_its_callers():
    code, report = examine("classifier.py", {"self.norm(x)": "self.norm(x[..., :3])"})
    assert code == 2
    assert re.search(r"it fails at train.py:\d+ with RuntimeError: Given normalized_shape", report)
    assert "self.norm(x[..., :3])" in report
    assert "recording.py" not in report


@slow
def test_the_work_does_not_grow_with_the_dataset(notes):
    fetches = []
    for size in (1_000, 10_000_000):
        edits = {
            "return 48": f"return {size}",
            SAMPLE: f"        {noting(notes, '.')}{SAMPLE}",
            MODEL: MODEL + "longest = max(tokens.size(1) for tokens, _ in loader)\n",
        }
        notes.write_text("")
        assert examine("classifier.py", edits, ["--max-samples", 80])[0] == 0
        fetches.append(len(notes.read_text()))
    assert 80 < fetches[0] == fetches[1] < 400


def test_a_sample_that_kills_the_process_is_named(capsys):
    dies = "        if index == 29:\n            import os\n            os.kill(os.getpid(), 9)\n"
    assert examine("classifier.py", {SAMPLE: dies + SAMPLE})[0] == 2
    assert "while it read sample 29." in capsys.readouterr().err


def follow(advice, script, edits):
    """The doctor's result for the script with the advised code in it."""
    code = advice[advice.index("from collatekit import") :]
    text = write_script(script, edits)
    Path("train.py").write_text(f"import torch\n{code}\n{text}")
    return doctor("--", "train.py")


def test_the_advice_for_a_broken_loader_was_run_through_the_step():
    code, report = examine("classifier.py", NO_COLLATE)
    assert code == 1
    assert "Model and loss: not checked, because DataLoader 1 fails." in report
    assert "With this collate function, the script gets through its step:" in report
    assert follow(report, "classifier.py", {"=collate)": "=collate_fn)"})[0] == 0


@slow
def test_the_advice_for_a_broken_loader_suits_trainer():
    code, report = examine("bert.py", {"arguments, collator,": "arguments, None,"})
    assert code == 1
    assert "the script gets through its step" in report
    assert "plain=True" in report
    assert follow(report, "bert.py", {"arguments, collator,": "arguments, collate_fn,"})[0] == 0


@slow
def test_advice_that_the_step_does_not_take_is_said_to_have_failed():
    code, report = examine("speech.py", NO_COLLATE)
    assert code == 1
    assert "the script's step didn't get through with it: it fails at train.py:" in report
    assert "not enough values to unpack" in report
    assert "gets through" not in report


@slow
def test_under_lightning_the_report_tells_the_two_loaders_apart():
    code, report = examine("images.py")
    validation, training, _ = report.split("\n\n", 2)
    assert code == 0
    assert "Read all 12 samples" in validation
    assert "The step takes" not in validation
    assert "Read all 40 samples" in training
    assert "The step takes its batches from this one." in training


@slow
def test_under_lightning_a_broken_training_loader_is_examined():
    code, report = examine("images.py", {"shuffle=True, collate_fn=collate": "shuffle=True"})
    assert code == 1
    assert "stack expects each tensor to be equal size" in report
    assert "DataLoader 2 fails" in report
    assert "collate_fn = Collate(" in report


@slow
@pytest.mark.parametrize("loader", ["loader", "DataLoader(dataset, 4, collate_fn=collate)"])
def test_a_script_that_evaluates_before_it_has_an_optimizer_is_followed_to_its_loss(loader):
    edits = {MODEL: f"{MODEL}for tokens, _ in {loader}:\n    model(tokens)\n"}
    code, report = examine("classifier.py", edits)
    assert code == 0, report
    assert "Loss: no padded position counts." in report

    edits["(logits, labels)"] = "(logits / tokens.size(1), labels)"
    code, report = examine("classifier.py", edits)
    assert code == 1
    assert "divides by the padded length" in report


TWO_MODES = """
def predict():
    predictions = [model(tokens) for tokens, _ in loader]
    NOTE
def fit_it():
    model(next(iter(loader))[0]).sum().backward()
def main(only_predicts):
    BODY
main(True)
"""


@slow
@pytest.mark.parametrize(
    ("body", "runs_on"),
    [
        ("if only_predicts:\n        predict()\n    else:\n        fit_it()", False),
        ("if only_predicts:\n        predict()\n        return\n    fit_it()", False),
        ("predict()\n    if not only_predicts:\n        fit_it()", True),
    ],
)
def test_a_script_that_only_predicts_passes_and_runs_on_only_if_it_may_train(body, runs_on, notes):
    text = write_script("classifier.py").partition("optimizer =")[0]
    modes = TWO_MODES.replace("NOTE", noting(notes, "saved")).replace("BODY", body)
    Path("train.py").write_text(text + modes)
    code, report = doctor("--", "train.py")
    assert code == 0, report
    assert notes.exists() == runs_on


@slow
def test_an_optimizer_for_an_unused_or_a_frozen_part_of_the_model_is_no_second_model():
    parts = (
        "model.spare = nn.Linear(2, 2)\nmodel.conv.requires_grad_(False)\n"
        "others = [torch.optim.Adam(part.parameters()) for part in (model.spare, model.conv)]\n"
    )
    code, report = examine("classifier.py", {MODEL: MODEL + parts})
    assert code == 0, report


@slow
def test_a_field_that_the_samples_bring_at_one_size_is_named():
    edits = {
        PADDED: PADDED + ", torch.eye(CLASSES)[list(labels)]",
        "for tokens, labels in": "for tokens, _, labels in",
    }
    code, report = examine("classifier.py", edits)
    assert code == 0, report
    assert "Compared at two sizes: item 0. Of one size in all samples: item 2." in report


def chosen(samples):
    pair = Pair(dict(enumerate(samples)), default_collate)
    return [samples[choice.index] for choice in pair.choices]


@pytest.mark.parametrize("rare", range(12))
def test_the_two_samples_have_unlike_labels_even_if_one_label_is_rare(rare):
    labels = torch.eye(2)[[int(index == rare) for index in range(12)]]
    short, long = chosen([(torch.ones(3 + index % 6), labels[index]) for index in range(12)])
    assert len(short[0]) < len(long[0])
    assert not short[1].equal(long[1])


def test_the_two_samples_differ_clearly_in_each_field():
    lengths = [(10 + index, 20 + index // 2) for index in range(20)]
    short, long = chosen([(torch.ones(first), torch.ones(second)) for first, second in lengths])
    assert all(len(theirs) >= 1.3 * len(ours) for ours, theirs in zip(short, long, strict=True))


def test_two_images_have_unlike_aspect_ratios():
    sizes = [(side, side) for side in range(10, 30)] + [(20, 45)]
    short, long = chosen([torch.ones(3, *size) for size in sizes])
    assert long.shape == (3, 20, 45)
    assert short.size(1) < 20


@slow
@pytest.mark.parametrize("script", ["images.py", "bert.py"])  # Trainer starts Accelerate too
def test_a_framework_passes_when_it_is_really_launched(script):
    write_script(script)
    before = files()
    code, report = doctor("--", "python", "-u", "-B", "train.py", forked=False)
    assert code == 0, report
    assert files() == before


@slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_our_examples_pass(example, monkeypatch):
    monkeypatch.chdir(ROOT)
    code, report = doctor("--", "-m", f"{example}.fixed", "--limit", 64)
    if example == "sparse_tuples":  # it trains a second model afterwards, as a baseline
        assert code == 2, report
        assert report.count("Not checked") == 1
        assert "Loss: no padded position counts.\nNot checked: the parameters of the opt" in report
    else:
        assert code == 0, report


def test_a_bug_in_the_doctor_is_not_taken_for_a_finding(monkeypatch, capsys):
    monkeypatch.setattr("collatekit.doctor.runs.Script.run", lambda *arguments: 1 / 0)
    code, _ = examine("classifier.py", forked=False)
    assert code == 2
    assert re.search("the doctor has a bug.*ZeroDivisionError", capsys.readouterr().err, re.DOTALL)
