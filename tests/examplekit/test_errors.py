import json
import subprocess
import sys

import pytest

from examplekit.errors import UserError, note, printable, run_command

WITH_CONTROLS = "a\nb\x1b[2J\x9b\u2028"

KILLED_WORKER = """
import os, signal, time
from torch.utils.data import DataLoader
from examplekit.errors import run_command

def collate(_):
    os.kill(os.getpid(), signal.SIGKILL)

def main():
    stuck = type("Loader", (), dict(__del__=lambda self: time.sleep(99)))()  # as on a held lock
    list(DataLoader(range(4), collate_fn=collate, num_workers=2, multiprocessing_context="fork"))

run_command(main)
"""


def test_control_characters_are_shown_and_other_text_stays():
    assert printable(WITH_CONTROLS) == r"a\nb\u001b[2J\u009b\u2028"
    assert printable("می\u200cخواهم C:\\new 👍🏽") == "می\u200cخواهم C:\\new 👍🏽"
    assert json.loads(printable(json.dumps(WITH_CONTROLS, ensure_ascii=False))) == WITH_CONTROLS


def test_notes_and_errors_are_one_line_each(capsys, monkeypatch):
    def main():
        note(WITH_CONTROLS)
        raise UserError(f"{WITH_CONTROLS}.")

    monkeypatch.setattr("examplekit.interrupts.prepare", lambda: None)  # it would outlast the test
    with pytest.raises(SystemExit) as ended:
        run_command(main)
    assert ended.value.code == f"error: {printable(WITH_CONTROLS)}."
    assert capsys.readouterr().err == f"{printable(WITH_CONTROLS)}\n"


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_worker_that_is_killed_ends_in_one_line():
    argv = [sys.executable, "-W", "ignore", "-c", KILLED_WORKER]
    done = subprocess.run(argv, capture_output=True, text=True, check=False, timeout=90)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert line.startswith("error: DataLoader worker")
    assert "--num-workers" in line
