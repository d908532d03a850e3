"""Every band and bit of a file is read, and the same pixels give the same values in any format."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from examplekit.errors import UserError
from examplekit.older_runs import reading_as
from image_variable_size import fixed, predict
from image_variable_size.data.image_files import ImageFile
from tests.helpers import checkpoint_of, flags

from .test_data import header, save

BANDS = np.random.default_rng(0).integers(0, 2**16, (6, 7, 128), dtype=np.uint16)  # H, W, C


def assert_read_as(path, expected):
    """`expected` is [H, W, C]."""
    image = header(path)
    assert image.shape == image.load().shape[::-1]
    np.testing.assert_allclose(image.load().swapaxes(0, 1), expected, rtol=1e-6)


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 128])
@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), (">u2", 65535), ("i2", 1), ("f8", 1)])
@pytest.mark.parametrize("layout", ["pages", "appended", "contig", "separate"])
def test_a_tiff_keeps_every_band_and_bit(tmp_path, layout, dtype, white, channels):
    bands, path = BANDS[..., :channels].astype(dtype), tmp_path / "a.tif"
    options = {"photometric": "minisblack", "compression": "lzw"}
    if layout == "appended":
        for band in bands.transpose(2, 0, 1):
            tifffile.imwrite(path, band, append=True, **options)
    else:
        stored = bands if layout == "contig" else bands.transpose(2, 0, 1)
        planes = None if layout == "pages" else layout
        tifffile.imwrite(path, stored, planarconfig=planes, metadata=None, **options)
    assert_read_as(path, bands / white)


def test_a_fourth_band_is_alpha_only_in_a_picture(tmp_path):
    bands, path = BANDS[..., :4], tmp_path / "a.tif"
    tifffile.imwrite(path, bands, photometric="rgb")  # as an array is saved
    assert_read_as(path, bands / 65535)
    tifffile.imwrite(path, bands, photometric="rgb", metadata=None)
    opacity = bands[..., 3:] / 65535
    assert_read_as(path, (bands[..., :3] * opacity + 65535 * (1 - opacity)).round() / 65535)


def test_a_thumbnail_is_no_band_and_pages_of_other_sizes_are_refused(tmp_path):
    for name, kind in {"thumbnail.tif": 1, "pages.tif": 0}.items():
        tifffile.imwrite(tmp_path / name, BANDS[..., 0])
        tifffile.imwrite(tmp_path / name, BANDS[:2, :5, 1], append=True, subfiletype=kind)
    assert_read_as(tmp_path / "thumbnail.tif", BANDS[..., [0, 0, 0]] / 65535)
    with pytest.raises(UserError, match="its pages differ in size"):
        header(tmp_path / "pages.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_picture(tmp_path, orientation):
    picture = Image.fromarray(BANDS[..., 0])
    picture.getexif()[0x0112] = orientation
    tifffile.imwrite(tmp_path / "a.tif", BANDS[..., 0], extratags=[(0x0112, 3, 1, orientation)])
    assert_read_as(tmp_path / "a.tif", np.dstack([ImageOps.exif_transpose(picture)] * 3) / 65535)


WRITERS = {
    "a.png": lambda path, x: path.write_bytes(imagecodecs.png_encode(x)),
    "a.jp2": lambda path, x: path.write_bytes(imagecodecs.jpeg2k_encode(x, level=0)),
    "a.ppm": lambda path, x: path.write_bytes(b"P6 7 6 65535\n" + x.astype(">u2").tobytes()),
    "a.tif": lambda path, x: tifffile.imwrite(path, x, photometric="rgb"),
    "a.npy": lambda path, x: np.save(path, x.swapaxes(0, 1).astype(">u2")),
    "a.npz": lambda path, x: np.savez_compressed(path, cube=x.swapaxes(0, 1)),
    "a.pt": lambda path, x: torch.save(torch.from_numpy(x.swapaxes(0, 1)), path),
    "b.pt": lambda path, x: torch.save({"x": torch.from_numpy(x.swapaxes(0, 1))}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_16_bit_colour_has_the_same_values_in_any_format(tmp_path, name):
    WRITERS[name](tmp_path / name, BANDS[..., :3].copy())
    assert_read_as(tmp_path / name, BANDS[..., :3] / 65535)


def test_a_file_with_several_images_or_with_code_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", image=BANDS, mask=BANDS[..., 0])
    torch.save(torch.nn.ReLU(), tmp_path / "a.pt")
    frames = [Image.new("L", (4, 3), grey) for grey in (0, 99)]
    save(tmp_path / "a.gif", frames[0], save_all=True, append_images=frames[1:])
    for name, words in {"a.npz": "'mask'", "a.pt": "no plain tensor", "a.gif": "frames"}.items():
        with pytest.raises(UserError, match=f"{name}: .*{words}"):
            header(tmp_path / name)


def test_an_older_run_gets_the_pixels_that_it_had(tmp_path):
    pages = BANDS.transpose(2, 0, 1)[:5].astype(np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", pages)
    for name in ("a.png", "a.npy"):
        WRITERS[name](tmp_path / name, BANDS[..., :3].copy())
    with reading_as(2):
        assert_read_as(tmp_path / "a.tif", np.dstack([pages[0]] * 3) / 255)
        assert_read_as(tmp_path / "a.png", (BANDS[..., :3] >> 8) / 255)
        assert_read_as(tmp_path / "a.npy", BANDS[..., :3])


@pytest.mark.parametrize(("version", "peak"), [(2, 60000), (3, 60000 / 65535)])
def test_predict_and_resume_read_images_as_the_run_did(tmp_path, monkeypatch, version, peak):
    for n in range(6):
        file = save(tmp_path / f"data/{n % 2}/{n}.npy", np.full((3, 2 + n), 60000, np.uint16))
    options = flags("--data", tmp_path / "data", "--out", tmp_path)
    fixed.main([*options, "--epochs", "1"])
    torch.save(checkpoint_of(tmp_path) | {"first_version": version}, tmp_path / "checkpoint.pt")
    loaded, load = [], ImageFile.load

    def load_and_keep(image):
        loaded.append(load(image))
        return loaded[-1]

    monkeypatch.setattr(ImageFile, "load", load_and_keep)
    fixed.main([*options, "--epochs", "2", "--resume"])
    predict.main(flags("--run", tmp_path, file))
    assert [pixels.max() for pixels in loaded] == pytest.approx([peak] * len(loaded))
