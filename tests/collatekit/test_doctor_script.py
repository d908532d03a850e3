"""What the doctor does with a script besides finding leaks, and what it says it can't check."""

import re
from pathlib import Path

import pytest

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
        "no recorded torch call made",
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
def test_a_script_that_evaluates_before_it_has_an_optimizer_says_how_to_reach_its_step():
    evaluation = "for tokens, _ in DataLoader(dataset, 4, collate_fn=collate):\n    model(tokens)\n"
    edits = {
        MODEL: MODEL + evaluation,
        "F.cross_entropy(logits, labels)": "F.cross_entropy(logits / tokens.size(1), labels)",
    }
    assert "If it trains later, use --loader 2." in examine("classifier.py", edits)[1]
    code, report = examine("classifier.py", edits, ["--loader", 2])
    assert code == 1
    assert "divides by the padded length" in report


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
    assert code == 0, report
