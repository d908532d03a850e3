import csv
import gzip
import io
import json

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
        CLEAN.encode("utf-8-sig"),
        '"English"\t"Hinglish"\n'
        + "".join(f'"{n}"\t"{a}"\t"{b}"\n' for n, (a, b) in enumerate(ROWS)),
        "English,Hinglish\n" + "".join(f"{n},{a},{b}\n" for n, (a, b) in enumerate(ROWS)),
        "".join(json.dumps({"english": a, "Hinglish": b}) + "\n" for a, b in ROWS).replace(
            '"1.50"', "1.50"
        ),
        json.dumps(
            [{"id": 1, "translation": {"English": a, "Hinglish": b}} for a, b in ROWS], indent=1
        ),
        pytest.param(CLEAN + "\n" * 10**6 + " \n" * 10**6, id="blank lines"),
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
cells = cells.filter(lambda text: not {"\t", "\n"} <= set(text))  # which can be two stray quotes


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
        (CLEAN.encode() + b"\x81,a\n", "csv:5: these bytes aren't utf-8"),
        (CLEAN + "a\0,b\n", "csv:5: holds a NUL"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, content)


@pytest.mark.parametrize("codec", ["utf-16", "utf-16-be", "utf-16-le", "utf-32"])
def test_any_encoding_but_utf8_is_named(tmp_path, capsys, codec):
    assert read(tmp_path, CLEAN.encode(codec)) == ROWS
    assert f"pairs.csv: not UTF-8, so read as {codec}" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["«CAFÉ»", "€5 ± 2 °C ½", "“ÀÉÎÕÜ”…™", "ñ¿¡"])
@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_symbols_are_no_sign_of_another_encoding(tmp_path, text, codec):
    assert read(tmp_path, f"English,Hinglish\r\nsay {text},{text}\r\n".encode(codec)) == [
        [f"say {text}", text]
    ]


@pytest.mark.parametrize("emoji", ["👍🏽", "🇮🇳🇮🇳", "❤️🔥"])
def test_utf8_full_of_emoji_stays_utf8(tmp_path, capsys, emoji):
    assert read(tmp_path, "English,Hinglish\n" + f"{emoji},x{emoji}\n" * 3)[2] == [
        emoji,
        f"x{emoji}",
    ]
    assert capsys.readouterr().err == ""


def test_a_stray_byte_in_utf8_gets_a_note(tmp_path, capsys):
    read(tmp_path, "English,Hinglish\ncafé,x\n".encode() + b"\xff,a\n")
    assert "pairs.csv: not UTF-8, so read as cp1252" in capsys.readouterr().err


def test_two_stray_quotes_swallow_no_rows(tmp_path, capsys):
    text = 'English\tHinglish\n"I go\tchala\nb\tc\nno target\nand back"\twapas\n'
    assert read(tmp_path, text) == [['"I go', "chala"], ["b", "c"], ['and back"', "wapas"]]
    assert "csv:4: no text" in capsys.readouterr().err
    assert len(read(tmp_path, text.replace("\t", ","))) == 1  # in CSV they are quoting
    assert "join several lines into one row" in capsys.readouterr().err


def test_excels_quotes_in_tsv_go_and_doubtful_ones_get_a_note(tmp_path, capsys):
    assert read(tmp_path, 'English\tHinglish\r\n"Hi, you"\tx\r\n') == [["Hi, you", "x"]]
    assert capsys.readouterr().err == ""
    assert read(tmp_path, 'English\tHinglish\n"Hi"\tx\n') == [['"Hi"', "x"]]
    assert "csv:2: the quotes in '\"Hi\"' are kept as text" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", "\t,;")
def test_without_a_header_columns_go_by_number(tmp_path, delimiter):
    rows = [["Sit.", "Baitho."], ["1", "2"], ["Go.", "Jao."]]
    path = tmp_path / "pairs.txt.gz"
    text = "".join(delimiter.join([*row, "credit"]) + "\n" for row in rows)
    path.write_bytes(gzip.compress(text.encode()))
    assert read_columns(path, [("1", "2")], "").to_numpy().tolist() == rows
    with pytest.raises(UserError, match="give their numbers, from 1"):
        read_columns(path, [("English", "Hinglish")], "")
    with pytest.raises(UserError, match="no column 4"):
        read_columns(path, [("1", "4")], "")


def test_rows_above_the_header_and_records_without_a_key_are_counted(tmp_path, capsys):
    assert read(tmp_path, "go,jao\n" + CLEAN) == ROWS
    assert "csv:1: above the header" in capsys.readouterr().err
    assert read(tmp_path, '{"English": "a", "Hinglish": "b"}\n{"English": "c"}\n7') == [["a", "b"]]
    assert "2 unusable rows" in capsys.readouterr().err
