"""A default that would mislabel, merge or blend values is refused, and the way out works."""

import math
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision import tv_tensors

from collatekit import Collate, CollateError, Maybe, Pack, Pad, Resize, Stack, diagnose
from collatekit.arrow import ArrowDataset

from .helpers import assert_refused, assert_tensor, load

LABELS = [[-100, 2, 1], [1]]
FORMS = {
    "lists": list,
    "tensors": torch.tensor,
    "int32 arrays": lambda row: np.array(row, np.int32),
    "long tensors": lambda row: torch.tensor(row * 3000),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_targets_are_not_padded_with_class_0_unasked(form, side):
    assert_refused(Pad(side=side), list(map(FORMS[form], LABELS)), "Pad(-100)", "Pad(0)")


def test_the_named_value_gives_the_loss_of_the_samples_alone():
    logits = torch.randn(2, 3, 4)
    alone = F.cross_entropy(torch.cat([logits[0], logits[1, :1]]), torch.tensor([-100, 2, 1, 1]))
    torch.testing.assert_close(F.cross_entropy(logits.mT, Pad(-100)(LABELS).data), alone)


def test_a_stated_0_survives_a_pickle_and_shows_in_advice():
    assert pickle.loads(pickle.dumps(Pad(0)))(LABELS).data.tolist() == [[-100, 2, 1], [1, 0, 0]]
    assert_refused(pickle.loads(pickle.dumps(Pad())), LABELS, "Pad(-100)")
    assert_refused(Pad(0), [torch.tensor([row]) for row in LABELS], "use Pad(value=0, dims=1)")


def test_to_padded_asks_for_the_value_too():
    with pytest.raises(CollateError, match=r"to_padded\(-100\)"):
        Pack()(LABELS).to_padded()
    assert Pack()(LABELS).to_padded(0).data.tolist() == [[-100, 2, 1], [1, 0, 0]]


@pytest.mark.parametrize("first", [[-100, -3], [-101, -100], [-100.0, 2.0]])
def test_other_negative_values_are_padded_with_0(first):
    assert Pad()([first, [1]]).data.tolist() == [first, [1, 0]]


@pytest.mark.parametrize("key", ["labels", "label_ids", "ner_tags", "targets"])
@pytest.mark.parametrize("rule", [Pad(), Maybe(Pad())])
def test_plain_targets_are_known_by_their_name(key, rule):
    samples, collate = [{key: [2, 1]}, {key: [1]}], Collate({key: rule}, plain=True)
    assert_refused(collate, samples, key, "Pad(-100)", "Pad(0)")
    with pytest.raises(CollateError, match=r"Pad\(-100\)"):
        load(ArrowDataset(pa.Table.from_pylist(samples)), collate)


@pytest.mark.parametrize(
    ("key", "row", "settings"),
    [
        ("labels", [2, 1], {"plain": False}),
        ("labels", [2.0, 1.0], {}),
        ("decoder_input_ids", [2, 1], {}),
        ("label_mask", [1, 1], {}),
        ("target", [2, 1], {"masks": {"target": "real"}}),
    ],
)
def test_what_is_no_target_or_has_a_mask_is_padded_with_0(key, row, settings):
    batch = Collate({key: Pad()}, **{"plain": True} | settings)([{key: row}, {key: row[1:]}])
    assert batch[key].data.tolist() == [row, [1, 0]]


TIMES = [1700000000.5, 1700000030.0]
IDS = [123456789, 123456790, math.nan]


@pytest.mark.parametrize("numbers", [TIMES, [-t for t in TIMES], IDS, [math.inf, *IDS]])
def test_large_values_close_together_are_not_merged(numbers):
    assert_refused(Collate(), [{"t": x} for x in numbers], 'field "t"', "dtype=torch.float64")
    assert_refused(Pad(), [numbers, numbers[:1]], "dtype=")
    assert_refused(Pack(), [[[x] for x in numbers], []], "dtype=")
    assert_refused(Stack(), [list(map(torch.tensor, IDS))], "dtype=")
    np.testing.assert_array_equal(Stack(torch.float64)(numbers), numbers)
    np.testing.assert_array_equal(Stack(torch.float32)(numbers), np.float32(numbers))


@pytest.mark.parametrize("column", [TIMES, [TIMES, TIMES]])
def test_a_tables_timestamps_are_not_merged_and_the_doctors_rule_keeps_them(column):
    dataset = ArrowDataset(pa.table({"t": column}))
    with pytest.raises(CollateError, match=r"dtype=torch\.float64"):
        load(dataset, Collate())
    assert load(dataset, diagnose(dataset).collate)["t"].tolist() == column


ROWS = [[1700000001, 0.5], [1700000002, 0.7]]


@pytest.mark.parametrize(
    ("rule", "samples"),
    [
        (Pad, [ROWS]),
        (Pad, [[row[::-1] for row in ROWS], [], [[math.nan, 1700000003]]]),
        (Pack, [ROWS[:1], ROWS[1:]]),
        (Pad, [np.transpose(ROWS).tolist()]),
        (Stack, ROWS),
        (Stack, [[0.5, 1700000001.0], [0.7, 1700000002.0]]),
        (Stack, [list(map(torch.tensor, row)) for row in ROWS]),
    ],
)
def test_a_column_of_timestamps_is_not_merged(rule, samples):
    assert_refused(rule(), samples, "its column", "dtype=torch.float64")


def test_float64_keeps_the_column_and_the_doctor_chooses_it():
    assert Pad(dtype=torch.float64)([ROWS]).data.tolist() == [ROWS]
    samples = [{"x": ROWS}, {"x": ROWS[:1]}]
    assert diagnose(samples).collate(samples)["x"].data[0].tolist() == ROWS


def test_columns_of_large_measurements_still_become_float32():
    peaks = [[137.1, 2.8e9 + 1, math.nan], [152.1, 1.9e9 + 1, math.nan]]
    for samples in ([peaks], [peaks[:1]], [peaks, peaks[:1]]):
        assert Pad()(samples).data.dtype == torch.float32


def test_ids_too_long_for_float64_are_not_sent_there():
    assert_refused(Pad(), [[2**60, 2**60 + 1, math.nan]], "stay int64")


@pytest.mark.parametrize(
    "numbers",
    [[0.1, 0.1000001], [2.8e9 + 1, 1.9e9 + 1], [TIMES[0]] * 2, [math.nan], [2.8e9 + 1, 7.0]],
)
def test_measurements_still_become_float32(numbers):
    torch.testing.assert_close(Stack()(numbers), torch.tensor(numbers), equal_nan=True)


@given(
    st.sampled_from([2.0**23, 2.0**24 - 50, 3e7, -1.7e9]),
    st.lists(st.sampled_from([0, 0.25, 1, 60, 101, 5001, 7001, 2e4, 1e8]), min_size=1, max_size=4),
)
def test_the_refusal_follows_its_definition(start, steps):
    numbers = start + np.array(steps, np.float64)
    moves = np.abs(numbers.astype(np.float32) - numbers)[np.abs(numbers) > 2**24]
    if np.ptp(numbers) and (moves > np.ptp(numbers) / 100).any():
        assert_refused(Stack(), numbers.tolist(), "dtype=")
    else:
        assert_tensor(Stack()(numbers.tolist()), np.float32(numbers).tolist(), torch.float32)


CLASSES = np.array([[0, 12, 0], [12, 0, 12]])


def with_palette(indices, *colours):
    image = Image.fromarray(np.array(indices, np.uint8))
    image.putpalette([part for colour in colours for part in colour])
    return image


LABEL_MAP = with_palette(CLASSES, *[(20 * i, 0, 0) for i in range(13)])
RED, BLUE = with_palette([[0]], (255, 0, 0)), with_palette([[0, 0]], (0, 0, 255))


@pytest.mark.parametrize(
    "image", [*(CLASSES.astype(t) for t in (np.int32, np.int16, np.uint16, np.uint8)), LABEL_MAP]
)
def test_resize_makes_no_new_class(image):
    assert_refused(Resize(8), [image], 'mode="nearest"')
    assert np.unique(Resize(8, mode="nearest")([image])).tolist() == [0, 12]


PHOTO = np.random.default_rng(0).integers(256, size=(3, 40, 60), dtype=np.uint8)
REGIONS = PHOTO[0, :5, :6].repeat(8, 0).repeat(10, 1)  # about 30 classes
SPECK = np.pad(np.uint8([[10]]), ((1, 38), (7, 52)))


@pytest.mark.parametrize(
    "labels",
    [REGIONS, REGIONS / 255, SPECK, np.stack([0 * SPECK, SPECK]), PHOTO % 3 / 2],
    ids=["regions", "scaled", "speck", "two planes", "scattered"],
)
def test_a_label_map_is_known_by_its_values_under_any_name(labels):
    samples = [(PHOTO, 0 * labels), (PHOTO, labels)]
    assert_refused(Collate({0: Resize(16), 1: Resize(16)}), samples, 'field "1": sample 1')


def test_a_mask_is_known_by_its_type():
    assert_refused(Resize(16), [tv_tensors.Mask(PHOTO)], "is a Mask", 'mode="nearest"')


def test_pictures_are_blended_also_when_blank_or_beside_a_drawing():
    stroke = Image.new("L", (240, 160))
    ImageDraw.Draw(stroke).line((90, 10, 150, 150), 255, 20)
    digit, red = stroke.resize((60, 40)), Image.new("RGB", (9, 7), "red")
    ramp = torch.linspace(0, 1, 40)[:, None].expand(40, 60)
    for images in ([PHOTO], [PHOTO // 16], [ramp], [digit], [red], [REGIONS, PHOTO[0]]):
        assert torch.equal(Resize(16)(images), Resize(16, mode="bilinear")(images))


def test_with_a_mode_integers_are_blended():
    blend = Resize(8, mode="bilinear")
    expected = blend([CLASSES.astype(np.float32)]).round().tolist()
    assert blend([CLASSES.astype(np.uint8)]).tolist() == expected
    assert blend([CLASSES.astype(np.int32)]).tolist() == expected


@pytest.mark.parametrize("mode", [None, "nearest"])
def test_resize_does_not_take_the_height_for_channels(mode):
    images = [PHOTO.transpose(1, 2, 0), PHOTO[:, :20].transpose(1, 2, 0)]
    assert_refused(Resize(16, mode=mode), images, "permute=(2, 0, 1)", "permute=(0, 1, 2)")
    assert_refused(Resize(16, mode=mode), [np.stack(images[:1])], "permute=(0, 3, 1, 2)")
    expected = Resize(16, mode=mode)([PHOTO, PHOTO[:, :20]])
    assert torch.equal(Resize(16, mode=mode, permute=(2, 0, 1))(images), expected)
    assert Resize(16, mode=mode, permute=(0, 1, 2))(images[:1]).shape == (1, 40, 16, 16)


@pytest.mark.parametrize("rule", [Pad(dims=(1, 2)), Stack(), Collate(), Pack(Stack())])
def test_colours_are_not_taken_for_indices_unasked(rule):
    assert_refused(rule, [[RED, RED]] if isinstance(rule, Pack) else [RED], "convert('RGB')")
    assert_refused(Pad(), [[RED, RED], [RED]], "convert('RGB')")


@pytest.mark.parametrize(
    "rule",
    [Pad(255, dims=(1, 2)), Pad(dims=(1, 2), dtype=torch.int64), Resize((2, 3), mode="nearest")],
)
def test_a_rule_for_classes_takes_the_indices_of_one_palette(rule):
    assert rule([LABEL_MAP, LABEL_MAP]).data.tolist() == [[CLASSES.tolist()]] * 2
    assert_refused(rule, [RED, BLUE], "index 0 is the colour [255, 0, 0]")


def test_the_doctor_says_what_to_do_with_palette_images():
    diagnosis = diagnose([RED, BLUE])
    assert "palette image" in diagnosis.problems[0].description
    assert any("convert('RGB')" in note for note in diagnosis.notes)


VITALS = {"hr": 80.0, "temp": 37.0}


@pytest.mark.parametrize("rule", [Pad(), Pack(), Stack()])
@pytest.mark.parametrize("other", [{"temp": 36.0, "hr": 70.0}, {"hr": 70.0, "spo2": 98.0}])
@pytest.mark.parametrize("form", [lambda row: pd.DataFrame([row]), lambda row: [pd.Series(row)]])
def test_columns_of_other_names_are_not_joined(rule, other, form):
    assert_refused(rule, [form(VITALS), form(other)], "'temp'", "frame[names]")
    assert_refused(Stack(), [pd.Series(VITALS), pd.Series(other)], "'temp'", "to_numpy()")


def test_the_same_names_are_joined_whatever_the_rows_are_called():
    frames = [pd.DataFrame([VITALS], ["a"]), pd.DataFrame([{"temp": 36.0, "hr": 70.0}], ["b"])]
    batch = Pad()([frame[["hr", "temp"]] for frame in frames])
    assert batch.data.tolist() == [[[80, 37]], [[70, 36]]]


def test_names_along_a_padded_dim_may_differ_but_not_swap():
    counts = [pd.Series({"the": 2, "cat": 1}), pd.Series({"a": 3, "dog": 4})]
    assert Pad()(counts).data.tolist() == [[2, 1], [3, 4]]
    assert_refused(Pad(), [counts[0], counts[0].iloc[::-1]], "'cat'")


BYTES = torch.tensor([[[0, 128], [255, 64]]], dtype=torch.uint8)


@pytest.mark.parametrize("rule", [Collate(), Stack(torch.float32), Pad(dims=(1, 2)), Resize(4)])
@pytest.mark.parametrize("floats", [BYTES / 255, BYTES / 64 - 2])
def test_images_of_two_scales_are_not_mixed(rule, floats):
    assert_refused(rule, [BYTES, floats], "sample 0 is torch.uint8", "image / 255")
    assert_refused(Pad(), [[BYTES, floats]], "item 0 of sample 0")


def test_the_doctor_finds_the_image_of_another_scale():
    [problem] = diagnose([BYTES / 255] * 50 + [BYTES]).problems
    assert "sample 50 is torch.uint8" in problem.description


@pytest.mark.parametrize(
    "pair",
    [
        (BYTES, BYTES.float()),
        (BYTES, torch.zeros(1, 2, 2)),
        (BYTES // 255, BYTES / 255),
        (BYTES.long(), BYTES / 255),
        (BYTES.flatten(), BYTES.flatten() / 255),
    ],
)
def test_other_integers_go_beside_floats(pair):
    assert torch.equal(Stack()(pair), torch.stack(pair))


@pytest.mark.parametrize("rule", [Pad(), Pack(), Stack()])
@pytest.mark.parametrize("kind", [np.timedelta64, np.datetime64])
def test_times_are_refused_with_the_way_to_numbers(rule, kind):
    assert_refused(rule, [[kind(1, "s")], [kind(1, "ms")]], "/ np.timedelta64(1, 's')")


def test_a_field_of_durations_does_not_break_the_advice_for_another():
    samples = [{"ids": [1] * n, "gaps": [np.timedelta64(1, "s")] * n} for n in (1, 2)]
    assert_refused(Collate(), samples, "'ids': Pad()")
    assert diagnose(samples).collate(samples)["gaps"] == [sample["gaps"] for sample in samples]
