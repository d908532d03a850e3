"""The script on small synthetic records in MassBank's layout."""

import csv
import json
from collections import Counter

import pytest

from examplekit.errors import UserError
from sparse_tuples.data.readers import ReaderArgs, read_records
from sparse_tuples.massbank_subset import main
from tests.helpers import flags

RECORD = """ACCESSION: MSBNK-Lab-{name}
AUTHORS: Synthetic data, Laboratory Ü
LICENSE: {licence}
CH$FORMULA: {formula}
CH$LINK: CAS 0-00-0
CH$LINK: INCHIKEY {compound}-{name}-N
AC$INSTRUMENT_TYPE: {instrument}
AC$MASS_SPECTROMETRY: MS_TYPE {level}
PK$ANNOTATION: m/z tentative_formula formula_count mass error(ppm)
  11.1111 C1+ 1 11.1111 0.1
PK$NUM_PEAK: 2
PK$PEAK: m/z int. rel.int.
{peaks}//
"""
USUAL = {
    "licence": "CC BY",
    "formula": "C12H9Cl2NNaO3",
    "compound": "AAAA",
    "instrument": "LC-ESI-QTOF",
    "level": "MS2",
    "peaks": "  50.04 120.5 1\n  203.0871 2.5e6 999\n",
}


def write(folder, name, end="\n", **changes):
    (folder / "Lab").mkdir(exist_ok=True)
    text = RECORD.format(name=name, **USUAL | changes)
    (folder / "Lab" / f"MSBNK-Lab-{name}.txt").write_text(text, "utf-8", newline=end)


def subset(folder):
    main(flags(folder, folder / "out"))
    files = (folder / "out").glob("*.jsonl")
    return {file.stem: list(map(json.loads, file.read_text().splitlines())) for file in files}


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("formula", "atoms"), [("C12H9Cl2NNaO3", [12, 9, 1, 3]), ("[C5H14NOs]+", [5, 14, 1, 0])]
)
def test_a_record_becomes_ids_weights_and_atom_counts(tmp_path, end, formula, atoms):
    write(tmp_path, "1", end, formula=formula)
    [[record]] = subset(tmp_path).values()
    expected = {"accession": "MSBNK-Lab-1", "ids": [500, 2031], "weights": [120.5, 2.5e6]}
    assert record == expected | {"target": atoms}
    with (tmp_path / "out" / "attribution.csv").open(encoding="utf-8") as file:
        [credit] = csv.DictReader(file)
    assert (credit["license"], credit["authors"]) == ("CC BY", "Synthetic data, Laboratory Ü")


def test_a_compound_has_at_most_three_spectra_and_all_in_one_split(tmp_path):
    for atoms in range(1, 61):
        for spectrum in range(1 + atoms % 5):
            write(tmp_path, f"{atoms}x{spectrum}", compound=f"K{atoms}", formula=f"C{atoms}")
    subset(tmp_path)
    splits = read_records(tmp_path / "out", ReaderArgs())  # as --data reads it
    counts = Counter((int(target[0]), split) for split in splits for _, target in splits[split])
    assert len(counts) == 60
    assert all(count == min(3, 1 + atoms % 5) for (atoms, _), count in counts.items())
    assert len(splits["train"]) > 2 * (len(splits["validation"]) + len(splits["test"]))


def test_whatever_is_left_out_is_counted(tmp_path, capsys):
    write(tmp_path, "kept", licence="CC0")
    write(tmp_path, "a", licence="CC BY-NC-SA")
    write(tmp_path, "b", instrument="GC-EI-TOF")
    write(tmp_path, "c", level="MS")
    write(tmp_path, "d", formula="N/A")
    write(tmp_path, "e", peaks="  N/A\n")
    [[record]] = subset(tmp_path).values()
    assert record["accession"] == "MSBNK-Lab-kept"
    notes = capsys.readouterr().err
    for words in ("1 record(s) under", "2 record(s) that", "1 record(s) without", "Lab-e.txt: "):
        assert words in notes


def test_a_folder_without_records_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no usable MSBNK"):
        subset(tmp_path)
    assert list(tmp_path.iterdir()) == []
