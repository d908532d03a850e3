import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examplekit.errors import UserError
from examplekit.tables import read_columns

CLEAN = "English,Hinglish\nwater,पानी\nNA,null\n007,1.50\n"
ROWS = [["water", "पानी"], ["NA", "null"], ["007", "1.50"]]


def read(folder, content, encoding=None):
    path = folder / "pairs.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_columns(path, [("English", "Hinglish")], "Hint.", encoding).to_numpy().tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(codec) for codec in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,\n", ",\n", "  \n")),
        *(CLEAN.replace(",", delimiter) for delimiter in (";", "\t", "|", ", ")),
        'My "English" list, 2024\n\n' + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("English,Hinglish", " ENGLISH ,hinglish"),
        ",Hinglish,English\n0,पानी,water\n1,null,NA\n2,1.50,007",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, capsys, content):
    assert read(tmp_path, content) == ROWS
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hello" she said', "a"], ['a 5" disk', "b"]],
        [['"never closed', "a"], ["next", "b"]],
        [['"opens here', "a"], ['closes here"', "b"]],
        [['"All of it quoted"', "a"]],
    ],
)
def test_quotes_in_tsv_text_stay_text(tmp_path, rows):
    assert read(tmp_path, "English\tHinglish\n" + "\n".join(map("\t".join, rows))) == rows


cells = st.text('ab ,;\t\n"', min_size=1, max_size=6).map(lambda text: f"x{text}y")
cells = cells.filter(lambda text: '" ' not in text)  # spaces after a line's last quote are dropped


@given(
    st.lists(st.lists(cells, min_size=2, max_size=2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_reads_back(tmp_path_factory, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(
        [["English", "Hinglish"], *rows]
    )
    assert read(tmp_path_factory.getbasetemp(), text.getvalue()) == rows


def test_unusable_rows_are_named_by_line_and_counted(tmp_path, capsys):
    text = (
        'Title\nEnglish,Hinglish\n"two\nlines",a\nno target,\nyes, no,b\nEnglish,Hinglish\nok,c\n'
    )
    assert read(tmp_path, text) == [["two\nlines", "a"], ["ok", "c"]]
    notes = capsys.readouterr().err
    for words in (
        "csv:5: no text in column Hinglish",
        "csv:6: 3 cells",
        "csv:7",
        "3 unusable rows",
    ):
        assert words in notes


def test_excels_ansi_is_read_with_a_note_and_others_by_flag(tmp_path, capsys):
    assert read(tmp_path, "English,Hinglish\ncafé,it’s".encode("cp1252")) == [["café", "it’s"]]
    assert "cp1252" in capsys.readouterr().err
    assert read(tmp_path, "English,Hinglish\na,да".encode("cp1251"), "cp1251") == [["a", "да"]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("English,Hinglish\n", "no usable row"),
        ("a,b\n1,2\n", "no header with the columns English and Hinglish.*'a,b'.*Hint"),
        ("English,Hinglish,english\n1,2,3\n", "csv:1: two columns"),
        ('English,Hinglish\na,b\n"open, never closed,c\nd,e\n', "csv:3: can't split"),
        (CLEAN.encode() + b"\xff,a\n", "csv:5: these bytes aren't utf-8"),
        (CLEAN + "a\0,b\n", "csv:5: holds a NUL"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, content)
