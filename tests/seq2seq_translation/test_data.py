import functools
import hashlib
import http.server
import json
import threading

import pytest
import regex

from examplekit.errors import UserError
from examplekit.splits import Splits, complete
from seq2seq_translation import data, fixed, predict
from seq2seq_translation.data import readers
from seq2seq_translation.data.__main__ import main as show_data
from seq2seq_translation.data.readers import ReaderArgs, read_pairs
from seq2seq_translation.data.synthetic import synthetic_splits
from seq2seq_translation.data.vocab import Vocabulary, tokenise
from seq2seq_translation.evaluation import closing_scores, score
from tests.helpers import checkpoint_of, flags


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don’t set 3.5 alarms, OK?", ["don't", "set", "3.5", "alarms", ",", "ok", "?"]),
        ("मुझे हिंदी पसंद है।", ["मुझे", "हिंदी", "पसंद", "है", "।"]),
        ("எனக்கு தமிழ்", ["எனக்கு", "தமிழ்"]),
        ("می\u200cخواهم آب", ["می\u200cخواهم", "آب"]),
        ("我用wifi。", ["我", "用", "wifi", "。"]),
        ("Cafe\u0301\u00a0👍🏽", ["café", "👍🏽"]),
    ],
)
def test_any_script_tokenises(text, tokens):
    assert tokenise(text) == tokens


@pytest.mark.parametrize(
    "text", ["a well-known song by me", "मुझे हिंदी पसंद है।", "I don’t know it: 3.5/10"]
)
def test_a_perfect_translation_scores_100(text):
    assert score([" ".join(tokenise(text))], [text]) == pytest.approx({"chrf": 100, "bleu": 100})


def test_flags_are_split_as_graphemes_are():
    text = "🇮🇳🇩🇪\ufe0f🇫 🏳️‍🌈" + "🇮🇳" * 50
    assert tokenise(text) == regex.findall(r"(?=\S)\X", text)


def test_unknown_words_keep_their_identity_from_source_to_target():
    vocabulary = Vocabulary.from_pairs([("call and", "ko aur")] * 2)
    _, target = vocabulary.encode("Call Zoya and Kabir", "Kabir aur Zoya ko bulao")
    assert vocabulary.decode(target[1:-1], "Call Zoya and Kabir") == "kabir aur zoya ko <unk>"


def test_no_synthetic_sentence_is_in_two_splits():
    sources = [source for pairs in synthetic_splits().values() for source, _ in pairs]
    assert len(set(sources)) == len(sources) == 2000


def test_other_columns_are_named_by_flags(tmp_path, capsys):
    path = tmp_path / "pairs.dat"
    path.write_text("id;de;hi\n1;Wasser;पानी\n", encoding="utf-8")
    with pytest.raises(UserError, match="--source-column"):
        show_data(flags(path))
    show_data(flags(path, "--source-column", "de", "--target-column", "HI"))
    assert json.loads(capsys.readouterr().out) == {"source": "Wasser", "target": "पानी"}


def test_a_text_past_the_limit_is_refused_by_line(tmp_path):
    (tmp_path / "a.csv").write_text(f"English,Hinglish\na,b\n{'word ' * 1001},b\n")
    with pytest.raises(UserError, match=r"a\.csv:3: .*limit"):
        read_pairs(str(tmp_path / "a.csv"), ReaderArgs())


def test_overlap_is_reported_and_scored_apart():
    seen, new = ("Set an alarm", "ek alarm set karo abhi"), ("stop it", "ise abhi band karo na")
    splits = Splits(train=[("set  an alarm", "x")], validation=[seen], test=[seen, new])
    scores, overlap = closing_scores([seen[1], "zzz"], splits)
    assert overlap == {"validation": 1, "test": 0.5}
    assert scores["test_without_overlap"]["chrf"] == 0 < scores["test"]["chrf"]


def test_a_run_learns_its_words_from_training_alone_and_predicts_in_order(tmp_path, capsys):
    words = {"one": "ek", "two words": "do shabd", "three more things": "teen aur cheezein"}
    rows = "".join(f"{source},{target}\n" for source, target in words.items())
    (tmp_path / "train.csv").write_text(f"English,Hinglish\n{rows * 25}")
    for split in ("dev", "test"):
        (tmp_path / f"{split}.csv").write_text(f"English,Hinglish\n{rows}" + "secret,raaz\n" * 3)
    run = tmp_path / "run"
    fixed.main(flags("--data", tmp_path, "--out", run, "--epochs", 3, "--batch-size", 5))
    assert "secret" not in checkpoint_of(run)["setup"]["words"]
    capsys.readouterr()
    sentences = ["two words", "one", "", "Three more things"]
    for size in (1, 3):
        predict.main(flags("--run", run, "--batch-size", size, "--", *sentences, "--help"))
        lines = capsys.readouterr().out.splitlines()
        assert lines[:4] == ["do shabd", "ek", "", "teen aur cheezein"]
        assert len(lines) == 5


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A loopback server that stands in for the data set's home. Yields its folder."""
    folder, content = tmp_path / "served", b"en_query\tcs_query\r\nhello\tnamaste\r\n"
    folder.mkdir()
    for name in readers.HINGLISH_TOP_SHA256:
        (folder / name).write_bytes(content)
        monkeypatch.setitem(readers.HINGLISH_TOP_SHA256, name, hashlib.sha256(content).hexdigest())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(readers, "HINGLISH_TOP_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        yield folder
        server.shutdown()


def test_the_download_is_cached_and_a_damaged_cache_is_fetched_again(served, tmp_path):
    expected = dict.fromkeys(("train", "validation", "test"), [("hello", "namaste")])  # noqa: RUF024
    assert read_pairs("hinglish-top", ReaderArgs()) == expected
    (served / "train.tsv").unlink()
    next(tmp_path.glob("cache/**/test.tsv")).write_text("damaged")
    assert read_pairs("hinglish-top", ReaderArgs()) == expected


def test_a_wrong_or_missing_download_is_refused_and_not_kept(served, tmp_path):
    (served / "train.tsv").write_text("<html>Please log in</html>")
    with pytest.raises(UserError, match="checksum"):
        read_pairs("hinglish-top", ReaderArgs())
    (served / "train.tsv").unlink()
    with pytest.raises(UserError, match="404"):
        read_pairs("hinglish-top", ReaderArgs())
    assert not list(tmp_path.glob("cache/**/*.tsv"))


def test_hinglish_top_is_read_whole_and_has_the_known_baseline(real_data):
    folder = real_data / "hinglish_top"
    for name, sha256 in readers.HINGLISH_TOP_SHA256.items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == sha256
    splits = complete(read_pairs(str(folder), ReaderArgs()), seed=0, limit=None)
    assert splits.counts() == {"train": 2993, "validation": 1390, "test": 6513}
    assert ('play " Halo " by beyonce', "beyonce ka Halo play karo") in splits.validation
    scores, _ = closing_scores([""] * 6513, splits)
    assert scores["baseline"] == pytest.approx({"chrf": 36.7, "bleu": 7.7}, abs=0.06)


def test_a_byte_that_is_not_utf8_in_a_sentence_is_refused():
    with pytest.raises(UserError, match="sentence 2: this text isn't valid UTF-8"):
        predict.read_sentences(predict.Args(run=None, inputs=("ok", "caf\udce9")))


def test_sources_that_the_model_cannot_tell_apart_stay_in_one_split(tmp_path):
    rows = [f"{word} {n},{word} karo\n" for n in range(30) for word in ("call", "Call", "CALL ")]
    (tmp_path / "a.csv").write_text("English,Hinglish\n" + "".join(rows))
    splits, _ = data.load_splits(data.DataArgs(data=str(tmp_path / "a.csv")))
    parts = splits.train, splits.validation, splits.test
    assert [len({source.split()[1] for source, _ in part}) for part in parts] == [24, 3, 3]


def write_sides(folder, pattern, **texts):
    for language, text in texts.items():
        path = folder / pattern.format(language)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode())


@pytest.mark.parametrize(
    "pattern", ["train.{}", "train.en-hi.{}", "train_{}.txt", "{}.train", "train/corpus.{}"]
)
def test_a_file_per_language_is_read_given_which_is_the_source(tmp_path, capsys, pattern):
    write_sides(tmp_path, pattern, en='yes, "sir"\r\nlost\r\na\tb\r\n\r\n', hi="हाँ\n\nc\u2028d")
    write_sides(tmp_path, pattern.replace("train", "test"), en="go", hi="jao")
    with pytest.raises(UserError, match="--source-column en"):
        read_pairs(str(tmp_path), ReaderArgs())
    found = read_pairs(str(tmp_path), ReaderArgs(source_column="en"))
    assert found == {"train": [('yes, "sir"', "हाँ"), ("a\tb", "c\u2028d")], "test": [("go", "jao")]}
    assert f"{pattern.format('hi')}:2: no text" in capsys.readouterr().err.replace("\\", "/")
    assert read_pairs(str(tmp_path), ReaderArgs(source_column="hi"))["test"] == [("jao", "go")]


def test_parallel_text_needs_one_target_with_as_many_lines(tmp_path):
    write_sides(tmp_path, "corpus.{}", en="a\nb\n", hi="c\nd\n", de="e\n")

    def read(target):
        args = ReaderArgs(source_column="en", target_column=target)
        return read_pairs(str(tmp_path / "corpus.en"), args)

    assert read("hi") == {"train": [("a", "c"), ("b", "d")]}
    with pytest.raises(UserError, match=r"comes in en, de, hi.*--target-column"):
        read(None)
    with pytest.raises(UserError, match=r"corpus\.en has 2 lines, but .*corpus\.de has 1"):
        read("de")
