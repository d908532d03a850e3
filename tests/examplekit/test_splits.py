import pytest
from hypothesis import given
from hypothesis import strategies as st

from examplekit.errors import UserError
from examplekit.splits import complete, read_splits


def read(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return read_splits(folder, lambda file: [file.name])


@pytest.mark.parametrize("name", ["validation.tsv", "val.txt", "Valid", "DEV.csv"])
def test_splits_are_files_or_folders_under_their_usual_names(tmp_path, capsys, name):
    found = read(tmp_path, "Train/b", "Train/a", "Train/.DS_Store", name, "test.x", "README.md")
    assert found == {"train": ["a", "b"], "validation": [name], "test": ["test.x"]}
    assert "not read: README.md" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "words"),
    [(["train.csv", "val.csv", "dev.csv"], "dev.csv and val.csv"), (["a.csv"], "called train")],
)
def test_a_folder_that_is_unclear_is_refused(tmp_path, names, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, *names)


def test_each_missing_split_takes_a_tenth_by_the_seed():
    found = {"train": list(range(100))}
    splits = complete(found, seed=0, limit=None)
    assert splits.counts() == {"train": 80, "validation": 10, "test": 10}
    assert sorted(splits.train + splits.validation + splits.test) == found["train"]
    assert complete(found, 0, None) == splits != complete(found, 1, None)


def test_a_limit_samples_at_random_and_leaves_the_other_splits_alone():
    found = {"train": list(range(100)), "test": [-1]}
    whole, limited = complete(found, 0, None), complete(found, 0, 20)
    assert (limited.validation, limited.test) == (whole.validation, [-1])
    assert len(limited.train) == 20
    assert set(limited.train) < set(whole.train)
    assert max(limited.train) > 50


def test_too_few_samples_are_refused():
    with pytest.raises(UserError, match="at least 3"):
        complete({"train": [1, 2]}, 0, None)


def test_a_splits_name_may_be_part_of_a_files_and_shards_are_joined(tmp_path):
    shards = ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"]
    found = read(tmp_path, *shards, "dev.en-hi.jsonl", "myTest.csv", "constraints.txt")
    assert found == {"train": shards, "validation": ["dev.en-hi.jsonl"], "test": ["myTest.csv"]}


@pytest.mark.parametrize("other", ["train2.csv", "train_more.tsv", "myTest.csv", "val_2.csv.gz"])
def test_a_file_that_is_named_like_a_split_is_never_left_out(tmp_path, other):
    assert read(tmp_path, "train.csv", "train_it.py", "notes.csv") == {"train": ["train.csv"]}
    with pytest.raises(UserError, match=f"{other} is named like .* wouldn't be read"):
        read(tmp_path, other)


def test_splits_stay_as_they_were_when_a_test_sample_goes():
    before = complete({"train": list(range(100))}, 0, 50)

    def without(sample):
        after = complete({"train": [n for n in range(100) if n != sample]}, 0, 50)
        return after.as_before(before.digests())

    after = without(before.test[0])
    assert (after.train, after.validation, after.test) == (
        before.train,
        before.validation,
        before.test[1:],
    )
    assert without(before.train[0]).digests()["train"] != before.digests()["train"]


@given(st.lists(st.integers(0, 12), max_size=60), st.integers(0, 9))
def test_equal_inputs_stay_in_one_split_and_no_split_is_empty(inputs, seed):
    samples = list(enumerate([0, 1, 2, *inputs]))
    splits = complete({"train": samples}, seed, None, input_of=lambda sample: sample[1])
    parts = splits.train, splits.validation, splits.test
    assert all(parts)
    assert sorted(sample for part in parts for sample in part) == samples
    assert sum(len({x for _, x in part}) for part in parts) == len({x for _, x in samples})


def test_given_splits_stay_as_they_are_though_they_overlap():
    found = {"train": [1, 1, 2], "validation": [1], "test": [2, 2]}
    splits = complete(found, 0, None, input_of=int)
    assert [splits.train, splits.validation, splits.test] == list(found.values())
