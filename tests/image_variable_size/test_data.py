import json
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from examplekit.errors import UserError
from image_variable_size import fixed, predict
from image_variable_size.data.__main__ import main as show_data
from image_variable_size.data.image_files import ImageFile
from image_variable_size.data.readers import ReaderArgs, read_images
from image_variable_size.data.synthetic import synthetic_splits
from image_variable_size.stock import StockNet
from tests.helpers import checkpoint_of, command, flags, metrics_of

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)  # H, W, C


def save(path, content=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        (content or Image.fromarray(PIXELS)).save(path, **options)
    return path


def header(path, max_side=None):
    return ImageFile.from_header(path, "label", max_side)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "YCbCr", "LAB"])
def test_any_mode_becomes_rgb(tmp_path, mode):
    white = Image.new("RGB", (6, 4), "white").convert(mode)
    # As cameras and scanners write it. Pillow reads YCbCr without compression only from 13 on.
    compression = "jpeg" if mode == "YCbCr" else None
    pixels = header(save(tmp_path / "a.TIFF", white, compression=compression)).load()
    assert pixels.shape == (6, 4, 3)
    assert pixels == pytest.approx(1, abs=0.02)


def test_a_file_whose_suffix_names_another_format_is_read(tmp_path):
    pixels = header(save(tmp_path / "a.jpg", format="PNG")).load()
    assert np.array_equal((pixels * 255).round(), PIXELS.transpose(1, 0, 2))


def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path):
    image = Image.fromarray(np.array([[300, 65535]], np.uint16))
    assert header(save(tmp_path / "a.png", image)).load()[:, 0, 0] == pytest.approx(
        [300 / 65535, 1]
    )


def test_a_shape_drawn_in_alpha_alone_survives(tmp_path):
    image = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    assert header(save(tmp_path / "a.png", image)).load()[:, 0, 0].tolist() == [0, 1]


@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
def test_exif_turns_the_pixels_and_the_header_size_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    image = header(save(tmp_path / f"a.{suffix}", exif=exif, lossless=True))
    assert image.shape == image.load().shape[::-1] == (3, 6, 4)
    if suffix != "jpg":
        assert np.array_equal((image.load() * 255).round(), np.rot90(PIXELS, -1).transpose(1, 0, 2))


def test_arrays_are_width_by_height_by_channels(tmp_path):
    array = np.random.default_rng(0).random((5, 7, 128)).astype(">f4")
    image = header(save(tmp_path / "a.npy", np.asfortranarray(array)))
    assert image.shape == (128, 7, 5)
    assert np.array_equal(image.load(), array)


def test_max_side_shrinks_only_what_is_larger(tmp_path):
    path = save(tmp_path / "a.png", Image.new("RGB", (100, 40)))
    assert header(path, 50).shape == header(path, 50).load().shape[::-1] == (3, 20, 50)
    assert header(path, 200).shape == (3, 40, 100)


@pytest.mark.parametrize(
    ("name", "content", "word"),
    [
        ("a.png", b"not a picture", "can't be read"),
        ("a.ppm", b"P6 20000 20000 255 ", "past the limit"),
        ("a.ppm", b"P6 10000 10000 255 ", "past the limit"),
        ("a.npy", np.array([{"pickled": 1}]), "can't be read"),
        ("a.npy", np.ones((2, 2, 2, 2)), "W×H×C"),
        ("a.npy", np.full((2, 2), np.nan), "NaN"),
        ("a.ppm", b"P6 8 8 255 cut short", "can't be read"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, name, content, word):
    with pytest.raises(UserError, match=f"{name}.*{word}"):
        header(save(tmp_path / name, content)).load()


def test_a_folder_as_people_keep_it(tmp_path, capsys):
    for name in ("cat/a.JPG", "cat/2020/b.png", "बिल्ली/c.Png", "stray.png"):
        save(tmp_path / name)
    for name in ("cat/notes.txt", "cat/._a.JPG", "__MACOSX/cat/a.png", "cat/damaged.png"):
        save(tmp_path / name, b"text")
    show_data(flags(tmp_path))
    output, notes = capsys.readouterr()
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["label"] for line in lines] == ["cat", "cat", "बिल्ली"]
    assert all(line["shape"] == [3, 4, 6] for line in lines)
    for words in ("damaged.png", "stray.png", "skipped 2 unusable images", "1 other file"):
        assert words in notes


def test_an_array_with_other_channels_is_named(tmp_path):
    for name, channels in (("a/1.npy", 5), ("a/2.npy", 8), ("b/3.npy", 8)):
        save(tmp_path / name, np.ones((4, 4, channels)))
    with pytest.raises(UserError, match=r"1\.npy: has 5 channel.*most images have 8"):
        read_images(tmp_path, ReaderArgs())


def test_a_file_that_fails_in_a_worker_ends_in_one_line(tmp_path):
    for index in range(6):
        save(tmp_path / f"data/{index % 2}/{index}.ppm", b"P6 8 8 255 cut short")
    options = "--data", tmp_path / "data", "--num-workers", 1, "--out", tmp_path / "run"
    result = command("image_variable_size.fixed", *options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert ".ppm: can't be read" in result.stderr.splitlines()[-1]


def test_a_synthetic_patchs_label_is_its_lesions_size_and_not_its_own():
    patches = synthetic_splits()["train"]
    large = [patch.label == "large" for patch in patches]
    assert abs(np.corrcoef(large, [np.prod(patch.shape) for patch in patches])[0, 1]) < 0.1
    lesion_pixels = [(patch.load()[..., 19] > 0.6).sum() for patch in patches[:40]]
    assert [count > np.pi * 4.25**2 for count in lesion_pixels] == large[:40]


@pytest.mark.parametrize("strategy", ["pad", "resize", "per-sample"])
def test_each_strategy_learns_and_predicts_in_the_order_given(tmp_path, capsys, strategy):
    rng, files = np.random.default_rng(0), []
    for index in range(40):
        label, shape = ["red", "blue"][index % 2], rng.integers(4, 20, 2).tolist()
        files.append(save(tmp_path / f"data/{label}/{index}.png", Image.new("RGB", shape, label)))
    options = "--strategy", strategy, "--size", 8, "--epochs", 2, "--batch-size", 4
    fixed.main(flags("--data", tmp_path / "data", "--out", tmp_path / "run", *options))
    assert metrics_of(tmp_path / "run")["test"] == {"accuracy": 1}
    assert (metrics_of(tmp_path / "run")["padding_fraction"] > 0) == (strategy == "pad")
    capsys.readouterr()
    for batch_size in (1, 7):
        predict.main(flags("--run", tmp_path / "run", "--batch-size", batch_size, *files))
        assert capsys.readouterr().out.split() == ["red", "blue"] * 20


def test_traffic_signs_are_read_whole(real_data, tmp_path):
    with tarfile.open(real_data / "gtsrb_subset.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = read_images(tmp_path, ReaderArgs())
    assert {split: len(images) for split, images in found.items()} == {"train": 3560, "test": 880}
    assert len({image.label for image in found["train"]}) == 43


def test_a_stock_net_trains_on_128_channels_and_predicts(tmp_path, capsys):
    rng = np.random.default_rng(0)
    shapes = rng.integers(20, 40, (12, 2)).tolist()
    files = [
        save(tmp_path / f"data/{i % 2}/{i}.npy", rng.random((*s, 128)))
        for i, s in enumerate(shapes)
    ]
    options = "--data", tmp_path / "data", "--epochs", 1, "--out", tmp_path / "run", "--overwrite"
    fixed.main(flags(*options, "--model", "shufflenet_v2_x0_5"))
    assert (
        checkpoint_of(tmp_path / "run")["training"]["weights"]["net.conv1.0.weight"].shape[1] == 128
    )
    capsys.readouterr()
    predict.main(flags("--run", tmp_path / "run", *files[:3]))
    assert len(capsys.readouterr().out.split()) == 3
    with pytest.raises(UserError, match="no conv net"):
        fixed.main(flags(*options, "--model", "vit_b_16"))
    with pytest.raises(UserError, match="too small for this model"):
        StockNet("squeezenet1_1", 3, 2)(torch.ones(1, 3, 8, 8))
