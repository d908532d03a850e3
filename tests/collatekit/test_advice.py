"""The rule that an error or the doctor gives works when it is pasted in."""

import re
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones, tensor
from torch.utils.data import DataLoader

import collatekit
from collatekit import Collate, CollateError, Keep, Pack, Pad, diagnose, masked, uncollate
from sparse_tuples.broken import six_records

NAMES = vars(collatekit) | {"torch": torch}


def rule_in(text):
    return eval(
        re.search(r"\buse ((?:Collate|Pa[dc]k?|Stack|Keep)\(.*\))\.$", text, re.M)[1], NAMES
    )


def error_of(rule, samples):
    with pytest.raises(CollateError) as caught:
        rule(samples)
    return str(caught.value)


def from_the_error(samples):
    try:
        Collate()(samples)
    except CollateError as error:
        return rule_in(str(error))
    return Collate()


def from_the_doctor(samples):
    diagnosis = diagnose(samples)
    if diagnosis.problems:  # the only kind here is the question whether a dim holds channels
        return rule_in(str(diagnosis.problems[-1]))
    return eval(str(diagnosis).rpartition("collate_fn = ")[2], NAMES)


both_ways = pytest.mark.parametrize("advised", [from_the_error, from_the_doctor])


@st.composite
def arrays(draw):
    """A strategy for one field's arrays, of which some dims vary."""
    fixed = draw(st.lists(st.sampled_from([None, None, 1, 2, 3, 6]), min_size=1, max_size=3))
    make = draw(st.sampled_from([lambda x: x, torch.Tensor.numpy, torch.Tensor.tolist]))
    dtype = draw(st.sampled_from([torch.int64, torch.float32]))
    sizes = [st.just(n) if n else st.integers(int(len(fixed) > 1), 7) for n in fixed]
    if len(fixed) == 3:  # channels last are moved, and so are tested apart
        sizes[2] = sizes[2] if fixed[0] == 6 and fixed[2] != 3 else st.just(7)
        sizes[0] = sizes[0] if fixed[0] else st.just(2)
    return st.tuples(*sizes).map(lambda s: make(torch.arange(np.prod(s)).view(s).to(dtype)))


LEAVES = arrays() | st.sampled_from([st.integers(0, 9), st.sampled_from(["a", "b"])])
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        inner.map(lambda item: st.lists(item, max_size=3))
        | st.dictionaries(st.sampled_from(["a", "labels", "c.d"]), inner, min_size=1).map(
            st.fixed_dictionaries
        )
        | st.lists(inner, min_size=1, max_size=3).map(lambda parts: st.tuples(*parts))
    ),
    max_leaves=5,
)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


@both_ways
@settings(max_examples=150)
@given(SCHEMAS.flatmap(lambda sample: st.lists(sample, min_size=1, max_size=4)))
def test_the_advised_rule_collates_any_nested_samples_and_uncollate_undoes_it(advised, samples):
    assert plain(uncollate(advised(samples)(samples))) == plain(samples)


@both_ways
@pytest.mark.parametrize(
    ("samples", "rule"),
    [
        ([[ones(3, 4, 5), ones(3, 6, 2)], [ones(3, 2, 2)]], "Pack(Pad(dims=(1, 2)))"),
        ([ones(105, 8, 64), ones(109, 8, 64)], "Pad()"),
        ([ones(2, 2), [ones(1), ones(3)], ones(1, 3)], "Pack(Pad())"),
        ([{"x": pd.Series([1, 2, 3])}, {"x": pd.Series([4])}], "{'x': Pad()}"),
        ([{"x": pd.Series(1, pd.date_range("2020", periods=n))} for n in (3, 1)], "{'x': Pad()}"),
        ([{"x": pd.Series(1, list(words))} for words in ("abc", "d")], "{'x': Pad()}"),
        ([pd.Series([1, 2, 3]), pd.Series([4])], "Pad()"),
    ],
)
def test_errors_and_the_doctor_give_the_same_rule(advised, samples, rule):
    assert repr(advised(samples)) == f"Collate({rule})"


@pytest.mark.parametrize("layout", ["torch", "numpy", None])
def test_rows_of_a_real_datasets_table_take_pack_of_pad(layout):
    rows = [[[1, 2], [3, 4]], [[5], [6, 7, 8]], [[9, 9, 9]]]
    table = pytest.importorskip("datasets").Dataset.from_dict({"x": rows}).with_format(layout)
    diagnosis = diagnose(table)
    assert diagnosis.problems == []
    [batch] = DataLoader(table, 3, collate_fn=diagnosis.collate)
    assert batch["x"].values.lengths.tolist() == [2, 2, 1, 3, 3]
    assert plain(uncollate(batch)) == [{"x": row} for row in rows]


@both_ways
@pytest.mark.parametrize("channels", [3, 128])
def test_the_rule_for_channels_last_images_feeds_a_conv_net(advised, channels):
    images = [torch.rand(w, h, channels) for w, h in [(9, 7), (6, 12)]]
    net = nn.Sequential(nn.Conv2d(channels, 2, 3, padding=1), nn.AdaptiveAvgPool2d(1))
    alone = torch.cat([net(image.permute(2, 0, 1)[None]) for image in images])
    torch.testing.assert_close(masked(net)(advised(images)(images)), alone)
    with pytest.raises(collatekit.UnsupportedOperation, match=r"channels come last.*permute"):
        masked(net)(Pad(dims=(0, 1))(images))


@both_ways
@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("anything", [[-100, 1, 2, -100], [-100, 1, -100]]),
        ("labels", [[5, 1, 2, 1], [3, 1]]),
        ("nerTags", [np.array([0, 1, 2], np.int32), np.array([3], np.int32)]),
        ("label", [ones(4, 5).byte(), ones(6, 2).byte()]),
        ("mask", [ones(4, 5).byte(), ones(6, 2).byte()]),
        (1, [ones(4, 5).long(), ones(6, 2).long()]),
    ],
)
def test_targets_are_padded_so_that_the_loss_is_that_of_the_samples_alone(advised, key, values):
    targets = [torch.as_tensor(value).long() for value in values]
    samples = [{"x": torch.rand(6, *t.shape), key: v} for t, v in zip(targets, values, strict=True)]
    batch = advised(samples)(samples)
    alone = sum(
        F.cross_entropy(s["x"][None], t[None], reduction="sum")
        for s, t in zip(samples, targets, strict=True)
    )
    together = F.cross_entropy(batch["x"].data, batch[key].data, reduction="sum")
    torch.testing.assert_close(together, alone)


def test_inputs_keep_their_zeros_and_what_may_be_a_target_gets_a_note():
    keys = ["input_ids", "attention_mask", "labels_mask", "output"]
    diagnosis = diagnose([dict.fromkeys(keys, tensor([1] * n)) for n in (1, 2)])
    assert diagnosis.collate.rules == dict.fromkeys(keys, Pad())
    assert [key for key in keys if f'"{key}" is padded with 0' in str(diagnosis)] == keys[2:]


def test_an_error_mends_every_field_at_once_and_keeps_what_the_user_chose():
    def mine(values):
        return len(values)

    samples = [
        {"a": ones(1, n), "b": ones(n), "c": ones(n), "odd": odd, "d": ones(n, 2), "e": ones(2, n)}
        for n, odd in [(2, "text"), (3, 1.5)]
    ]
    rules = {"a": Pad(7, side="left"), "b": Pad(9), "c": mine, "odd": Keep(), "e": Pack()}
    NAMES["mine"] = mine
    expected = rules | {"a": Pad(7, dims=1, side="left"), "d": Pad(), "e": Pack(dim=1)}
    assert rule_in(error_of(Collate(rules), samples)).rules == expected


@pytest.mark.parametrize("rule", [Pad(), Pack(), Pack(Pad()), Pad(dims=(-2, -1))])
def test_from_any_wrong_rule_one_step_leads_to_a_right_one(rule):
    samples = [[ones(3, 4, 5), ones(3, 6, 2)], [ones(3, 2, 2)]]
    assert rule_in(error_of(rule, samples)) == Pack(Pad(dims=(1, 2)))


def test_where_it_cannot_know_it_asks_and_gives_the_rule_for_the_other_answer():
    samples = [ones(3, 5, 9), ones(1, 6, 6), ones(3, 8, 4)]
    text = error_of(Collate(), samples)
    assert text.count("?") == 1
    assert "convert('RGB')" in text
    assert plain(uncollate(rule_in(text)(samples))) == plain(samples)


def test_sparse_records_are_offered_a_rule_with_no_padding():
    [offer] = [note for note in diagnose(six_records()).notes if "need no padding: " in note]
    (_, _, ids, _, weights), _ = eval(offer.partition("need no padding: ")[2], NAMES)(six_records())
    assert ids.offsets.tolist() == weights.offsets.tolist() == [0, 5, 12, 20, 29, 38, 48]
    assert "Pack()" in error_of(Collate(), six_records())


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"x": x}, lambda x: {"x": [x]}])
@pytest.mark.parametrize("value", [SimpleNamespace(x=ones(2)), pd.DataFrame({"a": [1, 2]})])
def test_an_object_that_stays_a_list_is_said_to(wrap, value):
    text = str(diagnose([wrap(value)] * 2))
    assert f"{type(value).__name__} objects, so it stays a list" in text


@pytest.mark.parametrize("slots", [False, True])
def test_attrs_samples_are_batched_as_dataclasses_are(slots):
    attrs = pytest.importorskip("attrs")
    Item = attrs.make_class("Item", ["ids", "y"], slots=slots, frozen=True)
    samples = [Item([1, 2], 0), Item([3], 1)]
    batch = Collate({"ids": Pad()})(samples)
    assert (type(batch), batch.ids.lengths.tolist(), batch.y.tolist()) == (Item, [2, 1], [0, 1])
    assert uncollate(batch)[1].ids.tolist() == [3]
    inside = [{"meta": sample} for sample in samples]
    assert Collate()(inside) == {"meta": samples}  # as any object does, until a rule enters it
    for data in (inside, inside[:1]):
        assert diagnose(data).collate(data)["meta"].y.tolist() == [0, 1][: len(data)]


@pytest.mark.parametrize("lengths", [range(3, 31), [6] * 28])
def test_a_sample_whose_labels_are_out_of_step_with_its_ids_is_named(lengths):
    samples = [{"ids": [1] * n, "mask": [1] * n, "labels": [1] * n} for n in lengths]
    samples.insert(11, {"ids": [1] * 6, "mask": [1] * 6, "labels": [1] * 4})
    [problem] = diagnose(samples).problems
    assert (problem.field, problem.indices) == ("labels", [11])


def test_fields_that_only_share_a_length_limit_are_not_out_of_step():
    sizes = [(128, 128)] * 95 + [(128, 20), (31, 128), (5, 9), (128, 77), (60, 128)]
    assert diagnose([(ones(a), ones(b)) for a, b in sizes]).problems == []


@pytest.mark.parametrize(
    ("samples", "is_offered"),
    [
        ([[3, 17, 40, 41], [8]], True),
        ([([40, 3, 17], [0.5, 1.0, 2.0]), ([8], [1.0])], True),
        ([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in ([9, 4, 7], [5])], False),
        ([{"position_ids": list(range(n))} for n in (1, 9)], False),
        ([ones(n, 80) for n in (1, 9)], False),
    ],
)
def test_pack_is_offered_only_for_sets_of_ids(samples, is_offered):
    assert ("Pack(" in str(diagnose(samples))) == is_offered
    assert ("Pack(" in error_of(Collate(), samples)) == is_offered


@both_ways
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_instance_masks_are_padded_in_their_number(advised, dtype):
    masks = [ones(n, 8, 8, dtype=dtype) for n in (1, 1, 1, 1, 1, 1, 2, 5)]
    assert diagnose(masks).problems == []
    assert advised(masks)(masks).data.shape == (8, 5, 8, 8)


@pytest.mark.parametrize(
    "samples",
    [
        [ones(n, 8, 8).bool() for n in (1, 1, 1, 3)],
        [{"masks": ones(n, 8, 8).byte()} for n in (1, 1, 1, 3)],
        [ones(n, 8, 8) for n in (1, 1, 1, 5)],
    ],
)
def test_what_is_no_image_gets_no_advice_about_colour(samples):
    assert "RGB" not in str(diagnose(samples)) + error_of(Collate(), samples)


def test_a_bool_field_gets_the_question_which_value_marks_padding():
    samples = [{"is_pad": torch.zeros(n).bool()} for n in (1, 2)]
    assert "Which value marks padding" in diagnose(samples).notes[0]
    assert "Which value marks padding" in error_of(Collate(), samples)


class NoIteration(UserDict):
    def __iter__(self):
        raise RuntimeError("iteration over a 0-d record")


class NoTruth(UserDict):
    def __bool__(self):
        raise RuntimeError("it has no truth value")


class NoRebuilding(UserDict):
    def __init__(self, fields):
        if not isinstance(fields["x"], torch.Tensor):
            raise RuntimeError("only tensors")
        super().__init__(fields)


@pytest.mark.parametrize("cls", [NoIteration, NoTruth, NoRebuilding])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"other": x, "ids": x["x"]}])
def test_a_type_that_fails_when_it_is_opened_or_batched_gets_a_rule_that_works(cls, wrap):
    samples = [wrap(cls({"x": ones(n)})) for n in (1, 2)]
    diagnosis = diagnose(DataLoader(samples, 2))
    assert "No rule" not in str(diagnosis)
    assert ("Keep" in repr(diagnosis.collate)) == (cls is not NoTruth)
    for collate in diagnosis.candidate_collates():
        assert len(collate(samples)) > 0
