"""The script on a small synthetic archive in GTSRB's layout."""

import zipfile
from collections import defaultdict

import pytest

from examplekit.errors import UserError
from image_variable_size.data.readers import ReaderArgs, read_images
from image_variable_size.gtsrb_subset import main
from tests.helpers import flags

TRACKS = {"00000": 5, "00001": 10}


def make_archive(path, root="GTSRB/Training"):
    """Frame n is 3 + n pixels wide."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("GTSRB/Readme-Images.txt", "synthetic")
        for label, tracks in TRACKS.items():
            archive.writestr(f"{root}/{label}/GT-{label}.csv", "Filename;Width")
            for track, frame in ((t, f) for t in range(tracks) for f in range(30)):
                image = f"P6 {3 + frame} 2 255\n".encode() + bytes(6 * (3 + frame))
                archive.writestr(f"{root}/{label}/{track:05}_{frame:05}.ppm", image)
    return path


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*.*"))


@pytest.mark.parametrize("root", ["GTSRB/Training", "GTSRB/Final_Training/Images"])
def test_five_frames_span_each_track_and_a_fifth_of_the_tracks_are_for_testing(tmp_path, root):
    main(flags(make_archive(tmp_path / "signs.zip", root), tmp_path / "out"))
    tracks = defaultdict(list)
    for split, images in read_images(tmp_path / "out", ReaderArgs()).items():
        for image in images:
            tracks[split, image.label, image.path.name[:5]].append(image.shape[2] - 3)
    assert len(tracks) == 15  # so none is in two splits
    assert [label for split, label, _ in tracks if split == "validation"] == ["00000", "00001"]
    assert [label for split, label, _ in tracks if split == "test"] == ["00000", "00001", "00001"]
    assert all([frame // 6 for frame in frames] == [0, 1, 2, 3, 4] for frames in tracks.values())


def test_the_seed_decides_the_subset(tmp_path):
    archive = make_archive(tmp_path / "signs.zip")
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        main(flags(archive, tmp_path / name, "--seed", seed))
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") != files_in(tmp_path / "c")


def test_a_mistake_is_named_and_leaves_nothing_behind(tmp_path):
    archive, out = make_archive(tmp_path / "signs.zip"), tmp_path / "out"
    with pytest.raises(UserError, match="exists already"):
        main(flags(archive, tmp_path))
    archive.write_bytes(archive.read_bytes()[:5000])
    with pytest.raises(UserError, match="Download the archive again"):
        main(flags(archive, out))
    with zipfile.ZipFile(archive, "w") as other:
        other.writestr("GTSRB/Final_Test/Images/00000.ppm", "")
    with pytest.raises(UserError, match="training archive"):
        main(flags(archive, out))
    assert list(tmp_path.iterdir()) == [archive]
