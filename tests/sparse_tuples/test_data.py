import bz2
import gzip
import json
import lzma
import math

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

from examplekit.errors import UserError
from sparse_tuples import fixed, predict
from sparse_tuples.broken import six_records
from sparse_tuples.data.__main__ import main as show_data
from sparse_tuples.data.readers import ReaderArgs, read_records
from sparse_tuples.data.records import entropy
from tests.helpers import ROOT, flags, metrics_of

SIX_RECORDS = ROOT / "sparse_tuples" / "six_records.txt"
RECORD = '{"ids": [3, 8], "weights": [1, 3], "target": [2]}'


def read(tmp_path, name, text, encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_records(tmp_path / name, ReaderArgs())["train"]


def test_the_six_records_keep_their_span_and_have_the_entropy_of_their_weights():
    features = [features for features, _ in six_records()]
    assert [span == max(ids) for _, span, ids, _, _ in features] == [False] + [True] * 5
    for _, _, _, given, weights in features:
        assert entropy(weights) == pytest.approx(given, abs=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", RECORD),
        (
            "a.txt",
            '\r\n# exported\r\n{"Target": 2, "IDS": [3.0, 8], "weights": [1e0, 3], "x": 1}\r\n',
        ),
        ("a.json", json.dumps([json.loads(RECORD)], indent=2)),
        ("a.SVM", "# comment\r\n+2 qid:4 3:1 8:3.0 # another\r\n\r\n"),
        ("a", "2 3:1 8:3"),
        ("a.txt", "[((2, 8, [3, 8], 0.5623351446, array([1., 3.])),\r\n array([ 2. ]))]"),
        (
            "a.txt",
            "((2, np.int64(8), [3, 8], np.float64(.5623351), array([1, 3], dtype=float32)), [2])",
        ),
    ],
)
def test_every_format_gives_the_same_tuple(tmp_path, name, text, encoding):
    [((count, span, ids, spread, weights), target)] = read(tmp_path, name, text, encoding)
    assert (count, span, ids, weights.tolist(), target.tolist()) == (2, 8, [3, 8], [1, 3], [2])
    assert spread == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    assert weights.dtype == target.dtype == np.float64


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.svm", "1\n"),
        ("a.jsonl", '{"ids": [], "weights": [], "target": 1}'),
        ("a.txt", "((0, 0, [], 0.0, array([], shape=(0,), dtype=float64)), array([1.]))"),
    ],
)
def test_a_record_may_be_empty(tmp_path, name, text):
    [(features, _)] = read(tmp_path, name, text)
    assert features[:4] == (0, 0, [], 0)


@pytest.mark.parametrize(
    ("name", "second_line", "word"),
    [
        ("a.jsonl", '{"ids": [1], "weights": [], "target": 1}', "1 ids but 0 weights"),
        ("a.jsonl", '{"ids": [1.5], "weights": [1], "target": 1}', "whole number"),
        ("a.jsonl", '{"ids": [true], "weights": [1], "target": 1}', "whole number"),
        ("a.jsonl", f'{{"ids": [{2**63}], "weights": [1], "target": 1}}', "64 bits"),
        ("a.jsonl", '{"ids": [1], "weights": [NaN], "target": 1}', "finite"),
        ("a.jsonl", '{"ids": [1], "weights": [1e39], "target": 1}', "finite"),
        ("a.jsonl", '{"ids": [1], "weights": [1], "target": [1, 2]}', "2 numbers"),
        ("a.jsonl", '{"ids": [1], "weights": [1]}', "no target"),
        ("a.jsonl", '{"weights": [1], "target": 1}', '"ids" is missing'),
        ("a.jsonl", '{"ids": [1], "values": [0.5], "target": 1}', '"values" has a number for each'),
        ("a.jsonl", '{"ids": [1], "ids": [2], "weights": [1], "target": 1}', "twice"),
        ("a.jsonl", '{"ids": [1], "wei', "valid JSON"),
        pytest.param("a.jsonl", "[" * 100_000, "nested", id="deep JSON"),
        ("a.jsonl", '{"x": ' + "[" * 40 + "]" * 40 + "}", "nested"),
        ("a.svm", "1 3:0,5", "3:0,5"),
        ("a.svm", "1,2 3:1", "one number as the label"),
        pytest.param("a.svm", "1" + " 1:1" * 1_000_001, "limit", id="huge record"),
        ("a.txt", "((2, 8, [3], 0.0, array([1.])), array([1.]))", "count is 2"),
        ("a.txt", "((1, 8, [3], 0.0, array([1., ..., 2.])), array([1.]))", "set_printoptions"),
        ("a.txt", "((1, 8, [3], 0.0, array([1.])), array([1.])", "never closed"),
        ("a.txt", "((1, 8, [3), 0.0", "closes nothing"),
        ("a.txt", "(1, 2, 3)", "Write each record as"),
        ("a.txt", "print(1 + 1)", "'print' isn't a number"),
        pytest.param("a.txt", "(" * 100_000, "nested", id="deep text"),
    ],
)
def test_a_bad_record_is_refused_by_file_and_line(tmp_path, name, second_line, word):
    first = {"a.jsonl": RECORD, "a.svm": "1 3:1", "a.txt": "((0, 0, [], 0, []), [1])"}[name]
    with pytest.raises(UserError, match=f"{name}:2: .*{word}"):
        read(tmp_path, name, f"{first}\n{second_line}\n")


def test_what_the_data_command_prints_reads_back_the_same(tmp_path, capsys):
    show_data(flags(SIX_RECORDS))
    for (features, target), (original, its_target) in zip(
        read(tmp_path, "six.jsonl", capsys.readouterr().out), six_records(), strict=True
    ):
        assert (features[2], *features[4], *target) == (original[2], *original[4], *its_target)


@pytest.mark.parametrize("strategy", ["pack", "same-size", "pad"])
def test_the_six_records_train_and_predict_with_no_nan(tmp_path, capsys, strategy):
    run, new = tmp_path / "run", tmp_path / "new.svm"
    fixed.main(flags("--data", SIX_RECORDS, "--out", run, "--epochs", 2, "--strategy", strategy))
    assert all(map(math.isfinite, metrics_of(run)["test"].values()))
    new.write_text("690:1 99999999999:2\n0\n")  # no target, an unseen id, and no ids
    capsys.readouterr()
    outputs = []
    for batch_size in (1, 5):
        predict.main(flags("--run", run, "--batch-size", batch_size, SIX_RECORDS, new))
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    assert [line.split()[3] for line in outputs[0].splitlines()] == ["37.3"] * 8


@pytest.mark.parametrize(
    ("name", "counts"), [("massbank", [7642, 889, 930]), ("a1a", [1605, 30956])]
)
def test_real_records_are_read_whole(real_data, name, counts):
    assert [len(split) for split in read_records(real_data / name, ReaderArgs()).values()] == counts


@pytest.mark.parametrize("name", ["a.parquet", "a.ARROW"])
def test_tables_give_the_same_tuple_and_name_a_bad_row(tmp_path, name):
    write = pyarrow.parquet.write_table if name == "a.parquet" else pyarrow.feather.write_feather
    columns = {"Target": [2, 1], "note": ["a", "b"], "weights": [[1, 3], []], "ids": [[3, 8], []]}
    write(pyarrow.table(columns), tmp_path / name)
    (features, target), _ = read_records(tmp_path / name, ReaderArgs())["train"]
    assert (features[:3], features[4].tolist(), target.tolist()) == ((2, 8, [3, 8]), [1, 3], [2])
    write(pyarrow.table(columns | {"ids": [[3, 8], None]}), tmp_path / name)
    with pytest.raises(UserError, match="row 2: ids is None"):
        read_records(tmp_path / name, ReaderArgs())
    write(pyarrow.table({"weights": [[1]]}), tmp_path / name)
    with pytest.raises(UserError, match="one column called ids"):
        read_records(tmp_path / name, ReaderArgs())


@pytest.mark.parametrize("more", [{}, {"weights": None}, {"tags": ["a", "b"]}])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_ids_without_weights_weigh_one_each(tmp_path, name, more):
    record = {"ids": [3, 8], "target": 2} | more
    if name == "a.jsonl":
        write_records(tmp_path / name, [record])
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / name)
    [((_, _, ids, spread, weights), target)] = read_records(tmp_path / name, ReaderArgs())["train"]
    assert (ids, weights.tolist(), target.tolist()) == ([3, 8], [1, 1], [2])
    assert spread == pytest.approx(math.log(2))


@pytest.mark.parametrize("name", ["a9a.t", "a.txt", "a.t.bz2", "a.svm.gz", "a.xz"])
def test_svmlight_is_known_by_its_content_and_may_be_compressed(tmp_path, name):
    pack = {"bz2": bz2.compress, "gz": gzip.compress, "xz": lzma.compress}
    (tmp_path / name).write_bytes(
        pack.get(name.split(".")[-1], bytes)(b"\n" * 10**7 + b"1\n-1 3:1\n")
    )
    records = read_records(tmp_path / name, ReaderArgs())["train"]
    assert [(features[2], *target) for features, target in records] == [([], 1), ([3], -1)]


def test_an_archive_that_is_cut_short_is_named(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"1 3:1\n")[:-5])
    with pytest.raises(UserError, match=r"a\.gz can't be unpacked"):
        read_records(tmp_path / "a.gz", ReaderArgs())


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_copies_of_records_with_random_targets_cannot_be_predicted(tmp_path):
    rng = np.random.default_rng(0)
    bags = [(rng.choice(10**4, 5, replace=False), rng.normal()) for _ in range(200)]
    records = [
        {"ids": rng.permutation(ids).tolist(), "weights": [1] * 5, "target": target}
        for ids, target in bags * 4
    ]
    file = write_records(tmp_path / "a.jsonl", records)
    fixed.main(flags("--data", file, "--out", tmp_path, "--epochs", 5, "--lr", 0.02))
    assert metrics_of(tmp_path)["test"]["r2"] < 0.2


def test_targets_far_from_zero_are_learnt_and_printed_as_those_near_it_are(tmp_path, capsys):
    def errors_and_predictions(start):
        records = [
            {"ids": [n % 4, 10 + n], "weights": [9, 1], "target": start + 20 * (n % 4)}
            for n in range(100)
        ]
        file, run = write_records(tmp_path / "a.jsonl", records), tmp_path / str(start)
        fixed.main(flags("--data", file, "--out", run, "--epochs", 3, "--lr", 0.1))
        capsys.readouterr()
        predict.main(flags("--run", run, file))
        predictions = [float(line) - start for line in capsys.readouterr().out.split()]
        return [metrics_of(run)["test"]["mae"], *predictions]

    near, far = errors_and_predictions(0), errors_and_predictions(1.7e9)
    assert far == pytest.approx(near, abs=1e-3)
    assert len(set(far)) > 4
