"""A sampler's state, taken while the loader's workers have run ahead of the loop."""

import pickle

import pytest
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, PackBatchSampler, ResumableLoader

SIZES = [1 + index * 7 % 20 for index in range(40)]
SAMPLERS = {
    "bucket": lambda: BucketBatchSampler(SIZES, batch_size=4),
    "pack": lambda: PackBatchSampler(SIZES, budget=50),
    "shorter than the prefetch": lambda: BucketBatchSampler(SIZES, batch_size=20),
}
LOADERS = [
    {"num_workers": 2},
    {"num_workers": 1, "prefetch_factor": 1},
    {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True},
]


def load(sampler, kind=DataLoader, **options):
    return kind(range(len(SIZES)), batch_sampler=sampler, collate_fn=list, **options)


def next_pass(make, state):
    sampler = make()
    sampler.load_state_dict(state)
    return list(sampler)


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("options", LOADERS, ids=str)
def test_with_workers_steps_done_is_exact_and_a_bare_state_starts_the_epoch_again(make, options):
    sampler, twin = make(), make()
    epochs, loader = [list(twin) for _ in range(3)], load(sampler, **options)
    for epoch in range(2):
        for steps, _ in enumerate(loader, 1):
            assert next_pass(make, sampler.state_dict(steps_done=steps)) == epochs[epoch][steps:]
            if steps < len(loader):
                assert next_pass(make, sampler.state_dict()) == epochs[epoch]
        assert next_pass(make, sampler.state_dict()) == epochs[epoch + 1]


def test_a_loop_that_is_left_just_before_its_end_loses_nothing():
    make = SAMPLERS["bucket"]
    sampler = make()
    for steps, _ in enumerate(load(sampler, num_workers=2), 1):
        if steps == len(sampler) - 1:
            break
    assert next_pass(make, sampler.state_dict()) == list(make())
    assert next_pass(make, sampler.state_dict(steps_done=steps)) == list(make())[-1:]


def test_without_workers_a_bare_state_is_exact_even_beside_another_loaders_workers():
    make = SAMPLERS["bucket"]
    sampler, epoch = make(), list(make())
    for _ in load(SAMPLERS["shorter than the prefetch"](), num_workers=1):
        sampler.set_epoch(0)
        for steps, _ in enumerate(load(sampler), 1):
            assert sampler.state_dict() == sampler.state_dict(steps_done=steps)
            assert next_pass(make, sampler.state_dict()) == epoch[steps:]
        assert steps == len(epoch)


def test_a_sampler_inside_a_generator_loses_nothing():
    class Wrapper:
        def __iter__(self):
            yield from sampler

    make = SAMPLERS["bucket"]
    sampler, epoch = make(), list(make())
    for steps, _ in enumerate(load(Wrapper(), num_workers=2), 1):
        assert next_pass(make, sampler.state_dict()) == epoch
        assert next_pass(make, sampler.state_dict(steps_done=steps)) == epoch[steps:]
    assert steps == len(epoch)


def test_after_a_resume_steps_done_counts_from_there_and_a_larger_count_is_refused():
    make = SAMPLERS["bucket"]
    first, second = make(), make()
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert second.state_dict(steps_done=0) == first.state_dict()
    for steps, _ in enumerate(load(second, num_workers=2), 1):
        assert next_pass(make, second.state_dict(steps_done=steps)) == list(make())[1 + steps :]
        if steps != 6:  # where the sampler has just run out, and only the total is known
            with pytest.raises(ValueError, match=f"at most {steps} batches"):
                second.state_dict(steps_done=1 + steps)
    assert steps == len(second) - 1


@pytest.mark.parametrize("steps", [-1, 0.5, 1])
def test_steps_that_were_never_taken_are_refused(steps):
    with pytest.raises(ValueError, match="steps_done"):
        SAMPLERS["bucket"]().state_dict(steps_done=steps)


def test_a_sampler_is_pickled_while_workers_draw_from_it():
    sampler = SAMPLERS["bucket"]()
    next(iter(load(sampler, num_workers=1)))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_set_epoch_says_when_it_comes_too_late_for_the_workers():
    sampler = SAMPLERS["bucket"]()
    iter(load(sampler, num_workers=1))
    with pytest.warns(UserWarning, match="have begun epoch 0"):
        sampler.set_epoch(2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumable_loader_goes_on_with_the_next_batch(workers):
    make = SAMPLERS["pack"]
    twin, loader = make(), load(make(), ResumableLoader, num_workers=workers)
    first, second = list(twin), list(twin)
    assert next_pass(make, loader.state_dict()) == first
    for steps, _ in enumerate(loader, 1):
        resumed = load(make(), ResumableLoader)
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == (first[steps:] or second)
    assert steps == len(first)

    # Between epochs, a state fits a sampler of other settings too.
    other, twin = load(SAMPLERS["bucket"](), ResumableLoader), SAMPLERS["bucket"]()
    other.load_state_dict(loader.state_dict())
    twin.set_epoch(1)
    assert list(other) == list(twin)


def test_a_resumable_loader_refuses_a_sampler_that_has_no_state():
    with pytest.raises(TypeError, match="needs a BucketBatchSampler"):
        list(ResumableLoader(range(4), batch_size=2))


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
@pytest.mark.parametrize("count", [len(SIZES) - 1, len(SIZES) + 20])
def test_a_resumable_loader_refuses_the_sampler_of_another_dataset(make, count):
    with pytest.raises(ValueError, match=f"{len(SIZES)} sizes, and the dataset has {count}"):
        next(iter(ResumableLoader(range(count), batch_sampler=make())))
