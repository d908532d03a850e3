"""The reports that the manual shows are what the doctor prints, and its advice in them works."""

import re
from pathlib import Path

import pytest

from ..helpers import ROOT
from .doctor_runs import doctor

LEAKY = (ROOT / "recipes/leaky.py").read_text()


def shown(page, script):
    block = rf"^\$ collatekit doctor -- {script}\n(.*?)```"
    return re.search(block, (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)[1]


def examine_edited(old, new):
    Path("train.py").write_text(LEAKY.replace(old, new))
    return doctor("--", "train.py")


def test_the_readme_and_the_doctors_page_show_the_real_report(monkeypatch):
    monkeypatch.chdir(ROOT)
    code, report = doctor("--", "recipes/leaky.py")
    assert code == 1
    assert shown("README.md", "recipes/leaky.py") == report
    assert shown("docs/doctor.md", "recipes/leaky.py") == report


@pytest.mark.slow
def test_the_fix_in_that_report_mends_the_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, report = examine_edited("tokens.size(1)", "(tokens != 0).sum(1, keepdim=True)")
    assert code == 0, report


@pytest.mark.slow
def test_the_shortened_report_on_a_broken_loader_has_only_real_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, report = examine_edited(", collate_fn=collate", "")
    assert set(shown("docs/doctor.md", "train.py").splitlines()) < set(report.splitlines())
