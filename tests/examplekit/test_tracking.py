import json
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest

from sparse_tuples.fixed import main
from tests.helpers import ROOT, flags, metrics_of

QUICK = "--data", ROOT / "sparse_tuples" / "six_records.txt", "--batch-size", 2, "--epochs", 2

CHECK_SIGNATURES = """
import inspect, json, sys
import wandb
from wandb.sdk.wandb_run import Run
real = {"init": wandb.init, "Image": wandb.Image}
real |= {"init().log": Run.log, "init().finish": Run.finish}
for name, positional, keywords in json.load(sys.stdin):
    positional += name.startswith("init().")  # self
    inspect.signature(real[name]).bind(*[None] * positional, **dict.fromkeys(keywords))
from examplekit.tracking import ONLY_WHAT_IS_LOGGED
settings = wandb.Settings(**ONLY_WHAT_IS_LOGGED)
assert all(getattr(settings, name) == value for name, value in ONLY_WHAT_IS_LOGGED.items())
"""


@pytest.fixture
def wandb(monkeypatch):
    """A recording stand-in: the real package may go online."""
    stand_in = mock.Mock(spec=["init", "Image"])
    monkeypatch.setitem(sys.modules, "wandb", stand_in)
    return stand_in


def test_wandb_is_not_touched_without_the_flag(wandb, tmp_path):
    main(flags(*QUICK, "--out", tmp_path))
    assert wandb.mock_calls == []


def test_config_losses_metrics_and_plots_are_logged(wandb, tmp_path):
    main(flags(*QUICK, "--out", tmp_path, "--wandb"))
    assert wandb.init.call_args.kwargs["config"]["batch_size"] == 2
    run = wandb.init.return_value
    logged = [(call.kwargs["step"], call.args[0]) for call in run.log.call_args_list]
    assert [step for step, values in logged if "loss" in values] == [1, 2, 3, 4]
    assert [step for step, values in logged if "validation_r2" in values] == [2, 4]
    assert logged[-1][1]["test_mae"] == metrics_of(tmp_path)["test"]["mae"]
    run.finish.assert_called_once()


def test_only_curves_and_numbers_leave_the_machine(wandb, tmp_path):
    main(flags(*QUICK, "--out", tmp_path, "--wandb"))
    wandb.Image.assert_called_once_with(str(tmp_path / "curves.png"))
    assert "six_records" not in str(wandb.mock_calls)
    assert wandb.init.call_args.kwargs["settings"]["console"] == "off"


def test_resuming_with_no_epochs_left_logs_the_test_scores(wandb, tmp_path):
    main(flags(*QUICK, "--out", tmp_path, "--wandb"))
    kept = {}

    def log(values, step):
        if step is None or step > 4:  # wandb drops what is logged for a step that it has closed
            kept.update(values)

    wandb.init.return_value.log = log
    main(flags("--out", tmp_path, "--wandb", "--resume"))
    assert kept["test_mae"] == metrics_of(tmp_path)["test"]["mae"]


@pytest.mark.parametrize("failing", ["import", "init", "log", "finish"])
def test_a_wandb_failure_never_costs_the_run(wandb, tmp_path, monkeypatch, capsys, failing):
    if failing == "import":
        monkeypatch.setitem(sys.modules, "wandb", None)
    else:
        owner = wandb if failing == "init" else wandb.init.return_value
        getattr(owner, failing).side_effect = ConnectionError("no network")
    main(flags(*QUICK, "--out", tmp_path, "--wandb"))
    assert metrics_of(tmp_path)["samples"]["train"] == 4
    assert capsys.readouterr().err.count("wandb failed") == 1


def test_the_calls_fit_the_real_signatures(wandb, tmp_path):
    main(flags(*QUICK, "--out", tmp_path / "run", "--wandb"))
    calls = [(name, len(args), list(kwargs)) for name, args, kwargs in wandb.mock_calls]
    with socket.create_server(("127.0.0.1", 0)) as trap:
        url = f"http://127.0.0.1:{trap.getsockname()[1]}"
        settings = {"MODE": "offline", "ERROR_REPORTING": "false"}
        settings |= dict.fromkeys(["DISABLE_GIT", "DISABLE_CODE"], "true")
        settings |= {f"X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")}
        settings |= dict.fromkeys(["BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"], url)
        settings |= dict.fromkeys(["DIR", "CONFIG_DIR"], str(tmp_path))
        environment = {k: v for k, v in os.environ.items() if not k.startswith("WANDB_")}
        environment |= {f"WANDB_{name}": value for name, value in settings.items()}
        argv = [sys.executable, "-c", CHECK_SIGNATURES]
        subprocess.run(argv, input=json.dumps(calls).encode(), env=environment, check=True)
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):  # nobody called
            trap.accept()


def test_resuming_goes_on_in_the_same_wandb_run(wandb, tmp_path):
    for options in (["a"], ["a", "--resume", "--epochs", 3], ["b"]):
        main(flags(*QUICK, "--wandb", "--out", tmp_path / options[0], *options[1:]))
    first, resumed, other = (call.kwargs for call in wandb.init.call_args_list)
    assert first["id"] == resumed["id"] != other["id"]
    assert resumed["resume"] == "allow"
