"""Cut a subset of mass spectra from MassBank's records, as a folder for `--data`."""

import csv
import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from examplekit.args import parse
from examplekit.errors import UserError, note, report_skipped, run_command
from examplekit.files import new_folder
from examplekit.text import read_text

SPECTRA_PER_COMPOUND = 3
SPLIT_SHARES = {"train": 8, "validation": 1, "test": 1}
CREDIT = ("ACCESSION", "LICENSE", "AUTHORS", "COPYRIGHT", "PUBLICATION")


@dataclass
class Args:
    """Take up to three openly licensed ESI MS2 spectra per compound, and split by compound."""

    records: tyro.conf.Positional[Path]
    """A clone or an unpacked release of MassBank-data."""
    out: tyro.conf.Positional[Path]
    """A new folder."""
    seed: int = 0
    """Decides the spectra and the split."""


def field(text: str, tag: str) -> str:
    """The rest of the first line that starts with `tag`, or "" if none does."""
    match = re.search(rf"^{re.escape(tag)}:? +(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def why_left_out(text: str) -> str | None:
    if field(text, "LICENSE") not in ("CC BY", "CC0"):
        return "under another licence"
    is_esi = "ESI" in field(text, "AC$INSTRUMENT_TYPE").split("-")
    if not is_esi or field(text, "AC$MASS_SPECTROMETRY: MS_TYPE") != "MS2":
        return "that aren't ESI MS2"
    has_formula = re.fullmatch(r"\[?([A-Z][a-z]?\d*)+(\]\d*)?[+-]*", field(text, "CH$FORMULA"))
    if not (has_formula and field(text, "CH$LINK: INCHIKEY")):
        return "without a formula or an InChIKey"
    return None


def to_record(text: str) -> dict[str, Any]:
    block = re.search(r"^PK\$PEAK:.*\n((?:(?: +\S+){3} *\n)+)\s*//", text, re.MULTILINE)
    if not block:
        raise ValueError("PK$PEAK isn't followed by lines of three numbers, and then //")
    peaks = [(float(mz), float(height)) for mz, height, _ in map(str.split, block[1].splitlines())]
    atoms = Counter[str]()
    for element, count in re.findall(r"([A-Z][a-z]?)(\d*)", field(text, "CH$FORMULA")):
        atoms[element] += int(count or 1)
    return {
        "accession": field(text, "ACCESSION"),
        "ids": [round(10 * mz) for mz, _ in peaks],
        "weights": [height for _, height in peaks],
        "target": [atoms[element] for element in "CHNO"],
    }


def read_compounds(folder: Path) -> dict[str, list[tuple[dict[str, Any], list[str]]]]:
    """Each compound's usable records, with their credits."""
    compounds, left_out, problems = defaultdict(list), Counter[str](), []
    for path in sorted(folder.rglob("MSBNK-*.txt")):
        try:
            text = read_text(path)
            if reason := why_left_out(text):
                left_out[reason] += 1
                continue
            spectrum = to_record(text), [field(text, tag) for tag in CREDIT]
        except (UserError, ValueError) as error:
            problems.append(str(error) if isinstance(error, UserError) else f"{path}: {error}")
            continue
        # The key's first block leaves out the stereochemistry, which a spectrum doesn't show.
        compounds[field(text, "CH$LINK: INCHIKEY").split("-")[0]].append(spectrum)
    report_skipped(problems, "record")
    for reason, count in left_out.items():
        note(f"left out {count:,} record(s) {reason}")
    if not compounds:
        raise UserError(f"{folder} holds no usable MSBNK-*.txt. Name the unpacked MassBank-data.")
    return compounds


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    rng, lines, credits = random.Random(args.seed), defaultdict(list), []
    with new_folder(args.out) as folder:
        for spectra in read_compounds(args.records).values():
            [split] = rng.choices(list(SPLIT_SHARES), list(SPLIT_SHARES.values()))
            for record, credit in rng.sample(spectra, min(SPECTRA_PER_COMPOUND, len(spectra))):
                lines[split].append(json.dumps(record) + "\n")
                credits.append(credit)
        for split, records in lines.items():
            (folder / f"{split}.jsonl").write_text("".join(records), "utf-8")
        with (folder / "attribution.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([[tag.lower() for tag in CREDIT], *sorted(credits)])
    counts = ", ".join(f"{len(lines[split]):,} {split}" for split in SPLIT_SHARES)
    print(f"wrote {counts} records to {args.out}, and their authors to attribution.csv")


if __name__ == "__main__":
    run_command(main)
