"""What an earlier release pickled still loads. Each folder in pickled/ is named after one."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from collatekit import Packed, Padded, uncollate

from .pickles import COLLATES, NESTED

RELEASES = sorted((Path(__file__).parent / "pickled").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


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


@pytest.mark.parametrize("name", COLLATES)
def test_a_pickled_collate_still_makes_its_pickled_batch(release, name):
    old_collate, old_batch = pickle.loads((release / f"{name}.pickle").read_bytes())
    collate, samples = COLLATES[name]
    assert contents(old_collate(samples)) == contents(old_batch) == contents(collate(samples))


def test_a_pickled_batch_still_comes_apart(release):
    _, batch = pickle.loads((release / "nested.pickle").read_bytes())
    for got, sample in zip(uncollate(batch), NESTED, strict=True):
        assert (got["meta"], got["ids"].tolist()) == (sample["meta"], sample["ids"])


def test_a_pickled_sampler_goes_on_with_its_next_epoch(release):
    sampler, batches = pickle.loads((release / "sampler.pickle").read_bytes())
    assert list(pickle.loads(sampler)) == batches


def test_a_saved_batch_loads_with_weights_only(release):
    with torch.serialization.safe_globals([Packed, Padded]):
        batch = torch.load(release / "batch.pt", weights_only=True)
    assert batch.values.lengths.tolist() == [1, 2, 3, 1, 1, 2]


def test_pickled_classes_keep_their_module_paths(release):
    old = (release / "nested.pickle").read_bytes()
    for pickled in (old, pickle.loads((release / "sampler.pickle").read_bytes())[0]):
        again = pickle.dumps(pickle.loads(pickled))
        assert library_modules_in(again) == library_modules_in(pickled) != set()
