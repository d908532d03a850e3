import io
import sys

import pytest

from examplekit.errors import UserError
from seq2seq_translation import fixed, predict
from seq2seq_translation.data.synthetic import synthetic_splits
from tests.helpers import flags

pytestmark = pytest.mark.xdist_group("translator")  # so that it is trained once
LINES = ["", "call mum", "  ", "will it rain in café delhi today", "set an alarm for noon", ""]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    pairs = [("English", "Hinglish"), *synthetic_splits()["test"][:60]]
    (folder / "pairs.csv").write_text("\n".join(map(",".join, pairs)))
    options = "--epochs", 4, "--batch-size", 4, "--lr", 0.02
    fixed.main(flags("--data", folder / "pairs.csv", *options, "--out", folder))
    return folder


@pytest.fixture
def translate(run, capsys):
    def lines(*words):
        capsys.readouterr()
        predict.main(flags("--run", run, *words))
        return capsys.readouterr().out.split("\n")[:-1]

    return lines


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-32", "\r")],
)
def test_a_file_or_a_pipe_gives_a_line_per_line(translate, tmp_path, monkeypatch, encoding, end):
    expected = [translate(line)[0] if line.strip() else "" for line in LINES]
    assert len(set(expected)) == 4
    raw = "".join(line + end for line in LINES).encode(encoding)
    (tmp_path / "in.txt").write_bytes(raw)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(raw)))
    assert translate("--input", tmp_path / "in.txt") == translate("--input", "-") == expected


@pytest.mark.parametrize(
    ("text", "lines"), [("", 0), ("\n\n", 2), ("call mum", 1), ("call\u2028mum\x0cnow\n", 1)]
)
@pytest.mark.parametrize("more", [[], ["--pretty", "--beam", 2]])
def test_only_line_ends_end_a_line(translate, tmp_path, text, lines, more):
    (tmp_path / "in.txt").write_text(text, "utf-8")
    assert len(translate("--input", tmp_path / "in.txt", *more)) == lines


def test_the_beam_changes_translations_and_the_batch_size_does_not(translate):
    sentences = [source for source, _ in synthetic_splits()["validation"][:12]]
    together = translate("--beam", 4, *sentences)
    assert (
        together == translate("--beam", 4, "--batch-size", 1, *sentences) != translate(*sentences)
    )


def test_pretty_lines_the_translations_up_in_any_script(translate):
    sentences = ["call  mum", "", "你好", "मुझे"]
    first, _, chinese, hindi = translate(*sentences)
    assert translate("--pretty", *sentences) == [
        f"call mum  |  {first}",
        "",
        f"你好      |  {chinese}",
        f"मुझे        |  {hindi}",
    ]


@pytest.mark.parametrize("word", ["in.txt", "-"])
def test_a_files_name_as_a_sentence_gets_a_note(run, word, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("call mum")
    predict.main(flags("--run", run, word))
    assert f"use --input {word}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to predict"),
        (["--input", "long.txt", "call mum"], "one or the other"),
        (["--beam", 0, "call mum"], "--beam must be at least 1"),
        (["--input", "long.txt"], "long.txt:3: this text is past the limit"),
        (["--input", "missing.txt"], "--input missing.txt can't be read"),
    ],
)
def test_a_mistake_is_named(translate, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "long.txt").write_text("call mum\n\n" + "word " * 1001)
    with pytest.raises(UserError, match=message):
        translate(*words)
