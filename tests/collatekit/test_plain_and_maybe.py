import pickle

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import collatekit
from collatekit import (
    Collate,
    CollateError,
    Keep,
    Maybe,
    Pack,
    Pad,
    Resize,
    Stack,
    diagnose,
    to_device,
    uncollate,
)
from collatekit.arrow import ArrowDataset

from .helpers import assert_refused, load

MASKS = {"ids": "mask"}
SAMPLES = [{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}]


def as_lists(batch):
    return {key: as_lists(x) if isinstance(x, dict) else x.tolist() for key, x in batch.items()}


@given(st.lists(st.sampled_from([{}, {"a": None}, {"a": 0}, {"a": 7}]), min_size=1, max_size=5))
def test_maybe_holds_those_present_and_says_whose_they_are(fields):
    samples = [{"meta": own | {"y": 1}} for own in fields]
    copies = pickle.loads(pickle.dumps(samples))
    batch = Collate({"meta.a": Maybe(Stack(torch.int64), shape=())})(samples)["meta"]
    assert batch["a"].values.tolist() == [f["a"] for f in fields if f.get("a") is not None]
    assert batch["a"].lengths.tolist() == [f.get("a") is not None for f in fields]
    assert batch["a"].sum().tolist() == [f.get("a") or 0 for f in fields]
    assert samples == copies


def test_maybe_takes_any_rule_and_any_record():
    batch = Collate({0: Maybe(Pad()), 1: Maybe(Keep()), 2: Maybe(Collate())})(
        [([1], None, {"a": 1}), (None, "x", None), ([2, 3], None, {"a": 2})]
    )
    assert batch[0].values.data.tolist() == [[1, 0], [2, 3]]
    assert [sample[1] for sample in uncollate(batch)] == [[], ["x"], []]
    assert batch[2].values["a"].tolist() == [1, 2]
    assert Collate(Maybe(Stack()))([None, 4]).batch_index.tolist() == [1]


def test_maybe_reads_a_tables_nulls():
    dataset = ArrowDataset(pa.table({"age": [61, None, 48]}))
    [batch] = DataLoader(dataset, 3, collate_fn=Collate({"age": Maybe(Stack())}))
    assert batch["age"].sum().tolist() == [61, 0, 48]


def test_an_error_inside_maybe_names_the_real_samples_and_its_rule_works():
    samples = [{"y": 0}, {"y": 0, "a": [1]}, {"y": 1}, {"y": 1, "a": [2, 3]}]
    with pytest.raises(CollateError, match=r"sample 1 is \[1\] but sample 3 is \[2\]") as caught:
        Collate({"a": Maybe(Stack())})(samples)
    advised = str(caught.value).split("Fix: use ")[1].split(".\n")[0]
    assert eval(advised, vars(collatekit))(samples)["a"].values.data.tolist() == [[1, 0], [2, 3]]


def test_the_doctor_suggests_maybe_and_then_finds_no_problem():
    samples = [{"y": 0, "a": 1.0}, {"y": 1}, {"y": 1, "a": None}, {"y": 0, "a": 2.0}]
    assert [p.description.endswith("or use Maybe.") for p in diagnose(samples).problems] == [
        True
    ] * 2
    diagnosis = diagnose(DataLoader(samples, 2, collate_fn=Collate({"a": Maybe(Stack())})))
    assert diagnosis.problems == []
    assert diagnosis.collate(samples)["a"].lengths.tolist() == [1, 0, 0, 1]
    assert diagnosis.collate(samples[1:3])["a"].sum().tolist() == [0, 0]


PATIENTS = [{"meta": {"age": 61}}, {"meta": {}}, {"meta": {"age": 48}}]


@pytest.mark.parametrize("name", ["agee", "ae", "aje", "Age", "aeg", "gae", "page"])
def test_maybe_under_a_misspelt_path_is_refused(name):
    assert_refused(Collate({f"meta.{name}": Maybe(Stack())}), PATIENTS, "did you mean 'age'")


def test_a_close_name_with_a_rule_of_its_own_is_another_field():
    batch = Collate({"x1": Stack(), "x2": Maybe(Stack())})([{"x1": 5}])
    assert (batch["x1"].tolist(), batch["x2"].lengths.tolist()) == ([5], [0])


def test_the_doctor_reports_a_path_that_no_sample_has():
    rules = {"meta.years": Maybe(Stack()), "meta.age": Maybe(Stack())}
    [problem] = diagnose(DataLoader(PATIENTS, 2, collate_fn=Collate(rules))).problems
    assert (problem.field, "no sample" in problem.description) == ("meta.years", True)


@pytest.mark.parametrize("method", ["sum", "mean", "amax", "to_padded"])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_absent_field_has_no_shape_to_pool_to(method, workers):
    batch = to_device(load([{}, {}], Collate({"v": Maybe(Stack())}), num_workers=workers), "cpu")
    with pytest.raises(CollateError, match=r'field "v".*\n.*Maybe\(Stack\(\), shape=\(3,\)\)'):
        getattr(batch["v"], method)()
    assert batch["v"].with_values(torch.ones(0, 3)).sum().shape == (2, 3)


@pytest.mark.parametrize(
    ("rule", "shape"), [(Stack(), (3, 4, 4)), (Resize(2), (3, 2, 2)), (torch.stack, (3, 4, 4))]
)
def test_with_a_shape_every_batch_pools_alike(rule, shape):
    maybe = Maybe(rule, shape=shape)
    assert maybe([torch.ones(3, 4, 4), None]).sum().shape == (2, *shape)
    assert torch.equal(maybe([None, None]).sum(), torch.zeros(2, *shape))
    assert_refused(maybe, [torch.ones(1, 4, 4), None], "shape=(1, ")


@pytest.mark.parametrize("rule", [Stack(), Pack(), Pad(), Keep(), torch.cat])
def test_a_plain_field_that_no_sample_has_is_none(rule):
    collate = Collate({"pixels": Maybe(rule)}, plain=True, masks={"pixels": "has_pixels"})
    batch = to_device(collate([{"y": 0}, {"y": 1, "pixels": None}]), "cpu")
    assert (batch["pixels"], batch["has_pixels"].tolist()) == (None, [[False], [False]])
    assert len(collate([{"y": 0}, {"y": 1, "pixels": torch.ones(1)}])["pixels"]) == 1


def test_a_packed_mask_that_would_blow_up_is_refused_before_it_is_allocated():
    samples = [{"ids": torch.zeros(n, dtype=torch.uint8)} for n in [10**7] + [1] * 999]
    collate = Collate({"ids": Pack()}, masks=MASKS)
    assert_refused(collate, samples, 'field "ids"', "9.3 GiB", "offsets")


def test_plain_gives_bare_tensors_with_each_mask_beside_its_field():
    rules = {"ids": Pad(side="left"), "meta.bag": Pack(), "age": Maybe(Stack())}
    collate = Collate(rules, plain=True, masks=MASKS | {"meta.bag": "real", "age": "has_age"})
    samples = [
        {"ids": [0, 2], "meta": {"bag": [4]}},
        {"ids": [3], "meta": {"bag": [5, 6]}, "age": 9},
    ]
    for twin in (
        collate,
        pickle.loads(pickle.dumps(collate)),
        eval(repr(collate), vars(collatekit)),
    ):
        assert as_lists(twin(samples)) == {
            "ids": [[0, 2], [0, 3]],
            "mask": [[True, True], [False, True]],
            "meta": {"bag": [4, 5, 6], "real": [[True, False], [True, True]]},
            "age": [9],
            "has_age": [[False], [True]],
        }
    assert collate(samples[:1])["has_age"].tolist() == [[False]]


def test_plain_and_masks_each_work_alone_and_inside_another_rule():
    assert Collate(Pack(Pad()), plain=True)([[[1], [2, 3]]]).tolist() == [[1, 0], [2, 3]]
    batch = Collate({"ids": Pad()}, masks=MASKS)(SAMPLES)
    assert torch.equal(batch["mask"], batch["ids"].mask)
    items = Pack(Collate({"ids": Pad()}, plain=True, masks=MASKS))([SAMPLES, []])
    assert items.values["mask"].tolist() == [[True, True], [True, False]]
    assert Collate({"ids": Pad()}, skip_none=True, plain=True, masks=MASKS)([None]) is None


@pytest.mark.parametrize(
    ("samples", "masks", "message"),
    [
        (SAMPLES, {"ids": "y"}, 'field "y": masks= would write a mask here'),
        ([s | {"mask": s["ids"]} for s in SAMPLES], MASKS, 'field "mask": masks= would write'),
        (SAMPLES, {"idz": "mask"}, "the mask for 'idz' matches no field.*\n.*did you mean 'ids'"),
        (SAMPLES, {"y": "mask"}, 'field "y": masks= can\'t put a mask'),
        (SAMPLES, {"y.x": "mask"}, "there are no fields here"),
        (SAMPLES, "mask", "map each field"),
    ],
)
def test_a_mask_that_has_no_place_is_named(samples, masks, message):
    with pytest.raises(CollateError, match=message):
        Collate({"ids": Pad()}, plain=True, masks=masks)(samples)


def test_advice_keeps_plain_and_masks():
    with pytest.raises(CollateError, match=r"Pad\(\)}, plain=True, masks={'ids': 'mask'}\)"):
        Collate(plain=True, masks=MASKS)(SAMPLES)


TAGGED = [{"ids": [5, 6, 7], "tags": [1, 2, 3]}, {"ids": [8, 9], "tags": [4, 5]}]


@pytest.mark.parametrize("tags", [Pad(-100), Maybe(Pad(-100))])
def test_fields_of_the_same_lengths_are_not_padded_on_opposite_sides(tags):
    collate = Collate({"ids": Pad(side="left"), "tags": tags}, plain=True, masks=MASKS)
    assert_refused(collate, TAGGED, 'field "tags"', '"ids"', 'side="left"', 'side="right"')
    assert_refused(Pack(collate), [TAGGED], 'side="left"')
    with pytest.raises(CollateError, match='side="left"'):
        load(ArrowDataset(pa.Table.from_pylist(TAGGED)), collate)


@pytest.mark.parametrize(("side", "row"), [("left", [-100, 4, 5]), ("right", [4, 5, -100])])
def test_a_stated_side_is_taken(side, row):
    collate = Collate({"ids": Pad(side="left"), "tags": Pad(-100, side=side)}, plain=True)
    for twin in (pickle.loads(pickle.dumps(collate)), eval(repr(collate), vars(collatekit))):
        assert twin(TAGGED)["tags"][1].tolist() == row


def test_opposite_sides_pass_where_lengths_differ_or_nothing_is_padded():
    collate = Collate({"ids": Pad(side="left"), "tags": Pad(-100)}, plain=True)
    assert collate([TAGGED[0], {"ids": [8, 9], "tags": [4]}])["tags"][1].tolist() == [4, -100, -100]
    assert collate(TAGGED[:1])["tags"].tolist() == [[1, 2, 3]]


AGES = [{"age": None}, {"age": [5]}, {"age": [7]}]


@pytest.mark.parametrize("rule", [Stack(), Pad(), Keep(), torch.tensor])
def test_plain_rows_do_not_lose_their_samples(rule):
    collate = Collate({"age": Maybe(rule)}, plain=True)
    assert_refused(collate, AGES, "sample 0", "masks={'age': 'is_present'}", "Maybe(Pack())")
    assert len(collate(AGES[1:])["age"]) == 2
    assert_refused(Collate(Maybe(rule), plain=True), [None, [5]], "return a dict")


def test_a_mask_at_any_level_or_pack_lets_the_rows_through():
    inner = Collate({"age": Maybe(Stack())}, masks={"age": "has"})
    outer = Collate({"a.age": Maybe(Stack())}, plain=True, masks={"a.age": "has"})
    for collate in (outer, Collate({"a": inner}, plain=True)):
        batch = collate([{"a": sample} for sample in AGES])["a"]
        assert as_lists(batch) == {"age": [[5], [7]], "has": [[False], [True], [True]]}
    assert Collate({"age": Maybe(Pack())}, plain=True)(AGES)["age"].tolist() == [5, 7]


def test_the_images_of_a_vision_language_batch_are_stacked_without_a_mask():
    samples = [{"pixel_values": None}, {"pixel_values": torch.ones(3, 2, 2)}]
    batch = Collate({"pixel_values": Maybe(Stack())}, plain=True)(samples)
    assert torch.equal(batch["pixel_values"], torch.ones(1, 3, 2, 2))
