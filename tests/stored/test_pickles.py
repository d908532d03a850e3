"""What an earlier release pickled still loads. Each folder in pickled/ is named after one."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from collatekit import Packed, Padded, uncollate

from .pickled_objects import OBJECTS
from .pickles import COLLATES, NESTED

RELEASES = sorted((Path(__file__).parent / "pickled").iterdir())
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def for_each_file(names):
    """The pickles of those names. An early release had only some of these things."""
    files = [file for release in RELEASES for file in sorted(release.glob("*.pickle"))]
    slow = {"masked-compiled": pytest.mark.slow}
    cases = [
        pytest.param(file, id=f"{file.parent.name}-{file.stem}", marks=slow.get(file.stem, ()))
        for file in files
        if file.stem in names
    ]
    return pytest.mark.parametrize("file", cases)


def contents(value):
    """Every type, setting and number in a batch, as values that compare with ==."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, Padded | Packed):
        return type(value), contents(vars(value))
    if isinstance(value, dict):
        return {key: contents(part) for key, part in value.items()}
    return (type(value), list(map(contents, value))) if isinstance(value, list | tuple) else value


def library_modules_in(pickled):
    words = [word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str)]
    return {word for word in words if word.startswith("collatekit.")}


def test_every_pickle_has_a_test():
    stored = {file.stem for release in RELEASES for file in release.glob("*.pickle")}
    assert stored <= {*COLLATES, *OBJECTS, "sampler"}


@for_each_file(COLLATES)
def test_a_pickled_collate_still_makes_its_pickled_batch(file):
    old_collate, old_batch = pickle.loads(file.read_bytes())
    collate, samples = COLLATES[file.stem]
    assert contents(old_collate(samples)) == contents(old_batch) == contents(collate(samples))


@for_each_file(OBJECTS)
def test_a_pickled_object_still_gives_what_it_gave(file):
    if file.stem == "packed-collator":
        pytest.importorskip("transformers")
    pickled, expected = pickle.loads(file.read_bytes())
    _, use = OBJECTS[file.stem]
    actual = use(pickle.loads(pickled))
    if file.stem.startswith("masked"):  # floats, which another processor rounds otherwise
        torch.testing.assert_close(actual, expected)
    else:
        assert contents(actual) == contents(expected)


@for_each_release
def test_a_pickled_batch_still_comes_apart(release):
    _, batch = pickle.loads((release / "nested.pickle").read_bytes())
    for got, sample in zip(uncollate(batch), NESTED, strict=True):
        assert (got["meta"], got["ids"].tolist()) == (sample["meta"], sample["ids"])


@for_each_release
def test_a_pickled_sampler_goes_on_with_its_next_epoch(release):
    sampler, batches = pickle.loads((release / "sampler.pickle").read_bytes())
    assert list(pickle.loads(sampler)) == batches


@for_each_release
def test_a_saved_batch_loads_with_weights_only(release):
    batch = torch.load(release / "batch.pt", weights_only=True)
    assert batch.values.lengths.tolist() == [1, 2, 3, 1, 1, 2]


@for_each_release
def test_a_saved_batch_with_text_loads_as_it_did_in_its_release(release):
    # The first release saved text as a subclass of list, which weights_only can't fill.
    batch = torch.load(release / "batch-with-text.pt", weights_only=release.name != "6b42f71")
    assert [sample["meta"] for sample in uncollate(batch)] == [sample["meta"] for sample in NESTED]


@for_each_release
def test_pickled_classes_keep_their_module_paths(release):
    old = (release / "nested.pickle").read_bytes()
    for pickled in (old, pickle.loads((release / "sampler.pickle").read_bytes())[0]):
        again = pickle.dumps(pickle.loads(pickled))
        assert library_modules_in(again) == library_modules_in(pickled) != set()
