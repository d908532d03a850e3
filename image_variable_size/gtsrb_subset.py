"""Cut a subset of traffic signs from GTSRB's training archive, as a folder for `--data`."""

import random
import re
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from examplekit.args import parse
from examplekit.errors import UserError, run_command
from examplekit.files import new_folder
from examplekit.splits import SPLIT_NAMES

FRAMES_PER_TRACK = 5
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1  # of the other tracks
FRAME = re.compile(r"(?:.*/)?(?P<label>\d{5})/(?P<track>\d{5})_\d{5}\.ppm")


@dataclass
class Args:
    """Take five frames from each track, which shows one physical sign, and split by track."""

    archive: tyro.conf.Positional[Path]
    """GTSRB-Training_fixed.zip, as downloaded."""
    out: tyro.conf.Positional[Path]
    """A new folder."""
    seed: int = 0
    """Decides the frames and the split."""


def choose(names: list[str], rng: random.Random) -> dict[str, str]:
    """The chosen files of the archive, each with its place in the subset."""
    classes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(names):
        if match := FRAME.fullmatch(name):
            classes[match["label"]][match["track"]].append(name)
    places = {}
    for label, tracks in classes.items():
        # Whole tracks, or the test would show signs that were trained on.
        for_testing = rng.sample(list(tracks), max(1, round(TEST_SHARE * len(tracks))))
        for track, frames in tracks.items():
            split = "test" if track in for_testing else "train"
            # A sign grows as the car nears it, so one frame from each fifth covers all its sizes.
            for part in np.array_split(frames, min(FRAMES_PER_TRACK, len(frames))):
                name = rng.choice(part.tolist())
                places[name] = f"{split}/{label}/{Path(name).name}"
    return places


def hold_out_validation(folder: Path, seed: int = 0) -> None:
    """Move whole tracks of each class from `folder`/train to `folder`/validation."""
    rng = random.Random(seed)
    for source in sorted((folder / "train").iterdir()):
        tracks = sorted({frame.name.partition("_")[0] for frame in source.iterdir()})
        count = max(1, round(VALIDATION_SHARE * len(tracks)))
        for track in rng.sample(tracks, min(count, len(tracks) - 1)):
            target = folder / "validation" / source.name
            target.mkdir(parents=True, exist_ok=True)
            for frame in sorted(source.glob(f"{track}_*")):
                frame.rename(target / frame.name)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    try:
        with zipfile.ZipFile(args.archive) as archive, new_folder(args.out) as folder:
            places = choose(archive.namelist(), random.Random(args.seed))
            if not places:
                raise UserError(
                    f"{args.archive} holds no file like 00000/00000_00000.ppm. Give GTSRB's "
                    "training archive: the test archive has no tracks."
                )
            for name, place in places.items():
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                (folder / place).write_bytes(archive.read(name))
            hold_out_validation(folder, args.seed)
    except zipfile.BadZipFile as error:
        raise UserError(f"{args.archive}: {error}. Download the archive again.") from None
    counts = (f"{len(list(args.out.glob(f'{split}/*/*'))):,} {split}" for split in SPLIT_NAMES)
    print(f"wrote {', '.join(counts)} images to {args.out}")


if __name__ == "__main__":
    run_command(main)
