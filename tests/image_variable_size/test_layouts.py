"""Image data sets as people have them."""

import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from examplekit.errors import UserError
from examplekit.older_runs import reading_as
from image_variable_size import fixed, predict
from image_variable_size.data import ImageDataset
from image_variable_size.data.readers import ReaderArgs, read_images
from tests.helpers import checkpoint_of, flags, metrics_of

from .test_data import header, save

TABLE = b"file_name,label\n1.png,a\n2.png,b\n"
AB, A = ["a", "b"], ["a"]


def make(folder, names, tables=()):
    for name in names.split():
        save(folder / name, np.ones((2, 2)) if name.endswith(".npy") else None)
    for name in tables:
        save(folder / name, tables[name])


def labels_in(path, **options):
    found = read_images(path, ReaderArgs(**options))
    return {split: [image.label for image in images] for split, images in found.items()}


@pytest.mark.parametrize(
    ("names", "tables", "expected", "words"),
    [
        ("1.png 2.png", {"labels.csv": TABLE}, {"train": AB}, ""),
        ("x/1.npy x/2.npy", {"info.csv": b"ID;Class\r\n1;a\r\n2;b"}, {"train": AB}, ""),
        (
            "x/1.png x/2.png",
            {"l.tsv": b"path\tlabel\nC:\\x\\1.png\ta\n./x/2.png\tb"},
            {"train": AB},
            "",
        ),
        (
            "e\u0301.png 2.png",
            {"labels.csv": TABLE.replace(b"1", "é".encode())},
            {"train": AB[::-1]},
            "",
        ),
        ("train/1.png train/2.png", {"train.csv": TABLE}, {"train": AB}, ""),
        ("train/1.png train/2.png", {"train/metadata.csv": TABLE}, {"train": AB}, ""),
        ("train/a/1.png train/b/2.png", {"train.csv": b"x,y"}, {"train": AB}, "folders' names"),
        (
            "train_images/1.png train_images/2.png test_images/1.png",
            {"train.csv": TABLE, "test.csv": b"file_name\n1.png", "sample_submission.csv": TABLE},
            {"train": AB},
            "the test images have no labels",
        ),
        (
            "images/1.png images/2.png images/3.png",
            {"train.csv": TABLE, "test.csv": b"image,label\n3.png,a"},
            {"train": AB, "test": A},
            "",
        ),
        ("train/a/1.png train/b/2.png test/1.png", {}, {"train": AB}, "have no labels"),
        (
            "seg_train/seg_train/a/1.png seg_train/seg_train/b/1.png seg_test/a/1.png pred/1.png",
            {},
            {"train": AB, "test": A},
            "not read: pred",
        ),
        ("bus/1.png car/1.png train/1.png", {}, {"train": ["bus", "car", "train"]}, ""),
        (
            "cat/1.png test_tube/1.png toy_train/1.png",
            {},
            {"train": ["cat", "test_tube", "toy_train"]},
            "",
        ),
        ("1.png 2.png", {"labels.csv": TABLE + b"1.png,a\n3.png,a"}, {"train": AB}, "2 unusable"),
        ("part_1/2.png part_2/1.png", {"labels.csv": TABLE}, {"train": AB[::-1]}, ""),
        (
            "part_1/IM_1.png part_1/IM_2.png part_2/IM_3.png",
            {"meta.csv": b"image_id,label\nIM_1,a\nIM_2,b\nIM_3,a", "pixels.csv": b"p0,label\n1,2"},
            {"train": [*AB, "a"]},
            "",
        ),
        ("a/1.png a/2.png b/1.png b/2.png", {"some.csv": TABLE}, {"train": [*"aabb"]}, ""),
        (
            "a/0.png a/2.png b/1.png b/3.png",
            {"classes.csv": b"id,label\n0,x\n1,y"},
            {"train": [*"aabb"]},
            "folders' names",
        ),
        (
            "a/1.png b/2.png a/3.png",
            {"train.csv": TABLE, "test.csv": b"image,label\n3.png,a"},
            {"train": AB, "test": A},
            "",
        ),
        (
            "1.png 2.png 3.png 4.png",
            {"l1.csv": TABLE, "l2.csv": b"id,label\n3,a", "test.csv": b"id,label\n4,a"},
            {"train": [*AB, "a"], "test": A},
            "",
        ),
        (
            "train/e\u0301/1.png train/b/1.png test/é/1.png",
            {},
            {"train": ["b", "é"], "test": ["é"]},
            "",
        ),
        ("a/1.png b/1.png runs/x/batch.png", {"runs/x/checkpoint.pt": b""}, {"train": AB}, ""),
        ("1.png 2.png 3.png", {"labels.csv": TABLE}, {"train": AB}, "3.png: is in no class's"),
    ],
)
def test_a_layout_is_read(tmp_path, capsys, names, tables, expected, words):
    make(tmp_path, names, tables)
    assert labels_in(tmp_path) == expected
    notes = capsys.readouterr().err
    assert words in notes if words else notes == ""


REFUSED = [
    ("x/1.png x/2.png", {"train.csv": TABLE, "test.csv": TABLE}, "1.png, are listed for both"),
    ("1.png 2.png", {"labels.csv": TABLE + b"1.png,b"}, "csv:4: 1.png is b here, but a"),
    ("1.png 2.png", {"l.csv": TABLE, "m.csv": b"id,label\n1,b"}, "1.png is b in .*m.csv, but a"),
    ("p/1.png q/2.png", {"meta.csv": b"id,dx\n1,a\n2,b"}, "meta.csv.*--label-column"),
    ("images/1.png images/2.png", {"my.csv": b"scan,dx\n1,a\n2,b"}, "my.csv.*--file-column"),
    ("1.png 1.bmp 2.png", {"labels.csv": b"id,label\n1,a\n2,b"}, "csv:2: 1 could be .*1.bmp"),
    ("a/1.png b/1.png", {"c/1.png": b"damaged"}, "No train image of class c"),
    ("a/1.png b/1.png", {"c/1.mat": b"MATLAB"}, "c holds no usable image.*to .npy"),
    ("1.png", {"labels.csv": TABLE}, "csv:3: no row of class b"),
    ("1.png 2.png", {"train.csv": TABLE, "train2.csv": TABLE}, "train2.csv is named like"),
    ("train/a/1.png train/b/1.png train2/a/1.png", {}, "train2 is named like"),
    ("train/CAT/1.png train/dog/1.png test/cat/1.png", {}, "'CAT' and 'cat'"),
    ("1.png 2.png", {"labels.csv": b"id,label\n1,7\n2,07.0"}, "'07.0' and '7'"),
    ("train/a/1.png train/b/1.png test/0/1.png", {}, "none is a training class"),
    ("", {f"{c}/1.npy": np.ones((3, 32, 32)) for c in AB}, "Add --channels-first"),
    ("a/1.png b/1.png", {"b/2.npy": np.ones((2, 2, 2, 2))}, "2.npy: holds float64 of shape"),
    ("a/1.png b/1.png", {"b/2.npy": np.full((2, 2, 3), 200)}, "2.npy: has values of up to 200"),
]


@pytest.mark.parametrize(("names", "files", "words"), REFUSED)
def test_a_layout_that_would_lose_or_mislabel_images_is_refused(tmp_path, names, files, words):
    make(tmp_path, names, files)
    with pytest.raises(UserError, match=words):
        labels_in(tmp_path)
    with reading_as(2):  # but a run that began on it goes on
        assert labels_in(tmp_path)["train"]


def test_an_older_run_keeps_the_folders_names_beside_a_table(tmp_path):
    make(tmp_path, "p/1.png q/2.png", {"labels.csv": TABLE, "q/3.npz": b""})
    with reading_as(2):
        assert labels_in(tmp_path) == {"train": ["p", "q"]}


@pytest.mark.parametrize("suffix", ["mat", "h5"])
def test_other_formats_are_told_to_become_npy(tmp_path, suffix):
    make(tmp_path, "", {f"a/1.{suffix}": b"1", f"b/1.{suffix}": b"2"})
    with pytest.raises(UserError, match=r"HDF5, to \.npy"):
        labels_in(tmp_path)


def test_a_label_with_control_characters_is_printed_as_one_line(tmp_path, capsys):
    write_distinct(tmp_path / "data", 6)
    records = [{"file": f"{n}.ppm", "label": f"a\n\x1b[{n // 3}m"} for n in range(6)]
    (tmp_path / "data/labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    fixed.main(flags("--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run"))
    assert r"classes: a\n\u001b[0m, a\n\u001b[1m" in capsys.readouterr().out
    predict.main(flags("--run", tmp_path / "run", tmp_path / "data/0/0.ppm"))
    assert capsys.readouterr().out[:-1] in (r"a\n\u001b[0m", r"a\n\u001b[1m")


def test_a_table_and_its_columns_can_be_named(tmp_path):
    make(tmp_path, "part1/1.png part2/2.png", {"truth.csv": b"scan,dx\n1,a\n2,b"})
    with pytest.raises(UserError, match="--file-column"):
        labels_in(tmp_path / "truth.csv")
    assert labels_in(tmp_path / "truth.csv", file_column="scan", label_column="dx") == {"train": AB}


def test_split_folders_without_labels_are_not_taken_for_classes(tmp_path):
    make(tmp_path, "train/1.png test/1.png")
    with pytest.raises(UserError, match="no usable image for train"):
        labels_in(tmp_path)


def write_arrays(folder, value=0):
    for n in range(20):
        save(folder / f"{n % 2}/{n}.npy", np.full((3, 4 + n % 3, 6), n % 2 + value, np.float32))
    return flags("--data", folder, "--epochs", 1, "--out", folder.parent / "run")


def test_channels_first_arrays_get_a_note_and_a_flag_that_predict_follows(tmp_path, capsys):
    options = write_arrays(tmp_path / "data")
    labels_in(tmp_path / "data")
    assert "--channels-first" in capsys.readouterr().err
    fixed.main([*options, "--channels-first"])
    assert "classes: 0, 1\n" in capsys.readouterr().out
    assert checkpoint_of(tmp_path / "run")["setup"]["channels"] == 3
    predict.main(flags("--run", tmp_path / "run", tmp_path / "data/0/0.npy"))
    assert capsys.readouterr().out in ("0\n", "1\n")


def test_new_values_in_the_same_files_are_other_data(tmp_path):
    fixed.main(write_arrays(tmp_path / "data"))
    with pytest.raises(UserError, match="data differs"):
        fixed.main([*write_arrays(tmp_path / "data", value=5), "--resume"])


def write_distinct(folder, count=30):
    for n in range(count):
        save(folder / f"{n % 2}/{n}.ppm", Image.new("RGB", (6, 4), (n, 0, 0)))


@pytest.mark.parametrize("mend", ["remove", "replace"])
def test_a_run_keeps_its_splits_when_a_test_image_is_removed_or_replaced(tmp_path, mend):
    write_distinct(tmp_path / "data")
    options = flags("--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run")
    fixed.main(options)
    image = fixed.load_splits(fixed.Args(data=options[1])).test[0].path
    image.unlink() if mend == "remove" else save(image)
    fixed.main([*options, "--resume"])
    counts = {"train": 24, "validation": 3, "test": 3 - (mend == "remove")}
    assert metrics_of(tmp_path / "run")["samples"] == counts


def test_copies_of_an_image_in_another_format_stay_in_one_split(tmp_path):
    write_distinct(tmp_path)
    for path in list(tmp_path.glob("*/*.ppm")):
        save(path.with_suffix(".png"), Image.open(path))
    splits = fixed.load_splits(fixed.Args(data=str(tmp_path)))
    parts = splits.train, splits.validation, splits.test
    assert [len(part) for part in parts] == [48, 6, 6]
    assert [len({image.path.stem for image in part}) for part in parts] == [24, 3, 3]


def chunk(kind, content):
    body = kind + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


@pytest.mark.parametrize("name", ["a.tif", "a.png"])
def test_a_grey_tiff_and_a_png_whose_tag_comes_late_are_turned(tmp_path, name):
    exif, grey = Image.Exif(), Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    exif[0x0112] = 6
    path = save(tmp_path / name, grey, **({"exif": exif} if name == "a.tif" else {}))
    if name == "a.png":
        raw = path.read_bytes()
        path.write_bytes(raw[:-12] + chunk(b"eXIf", exif.tobytes()[6:]) + raw[-12:])
    assert header(path).shape == (3, 3, 2)
    assert (header(path).load()[..., 0].T * 255).round().tolist() == [[3, 0], [4, 1], [5, 2]]


def test_shrunk_images_in_a_worker_hold_no_file_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    image = header(save(tmp_path / "a.png", Image.new("RGB", (120, 120))), max_side=100)

    def allow_few_files(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    dataset = ImageDataset([image] * 256, ["label"])
    assert list(
        DataLoader(dataset, 256, num_workers=1, collate_fn=len, worker_init_fn=allow_few_files)
    ) == [256]
