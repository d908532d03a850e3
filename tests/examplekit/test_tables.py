import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from examplekit.errors import UserError
from examplekit.older_runs import reading_as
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
        *(CLEAN.encode(f"utf-{kind}") for kind in ("8-sig", "16", "16-be", "16-le", "32")),
        "# words, by me\n" + CLEAN,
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
    try:
        assert read(tmp_path_factory.getbasetemp(), text.getvalue()) == rows
    except UserError:  # lines in a cell may look like rows, and then the message's fix works
        assert any("\n" in cell and delimiter in cell for row in rows for cell in row)
        mended = '"English"' + text.getvalue().removeprefix("English")
        assert read(tmp_path_factory.getbasetemp(), mended) == rows


def test_unusable_rows_are_named_by_line_and_counted(tmp_path, capsys):
    text = 'Title\nEnglish,Hinglish\n"two\nlines",a\nno target,\nEnglish,Hinglish\nok,c\n'
    assert read(tmp_path, text) == [["two\nlines", "a"], ["ok", "c"]]
    notes = capsys.readouterr().err
    for words in ("csv:5: no text in column Hinglish", "csv:6: the header", "2 unusable rows"):
        assert words in notes


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("codec", "text"), [("cp1252", "café"), ("cp1251", "да"), ("gbk", "你好")])
def test_an_8_bit_file_is_refused_by_line_and_read_by_flag(tmp_path, codec, text, end):
    content = end.join(["English,Hinglish", "a,b", f"c,{text}"]).encode(codec)
    with pytest.raises(UserError, match=r"csv:3: .*--encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, codec) == [["a", "b"], ["c", text]]


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig"])
def test_a_stray_byte_in_utf8_is_refused_by_line(tmp_path, codec):
    with pytest.raises(UserError, match=r"csv:3: .*--encoding"):
        read(tmp_path, "English,Hinglish\ntea,möchte\n".encode(codec) + b"\x92s late,a\n")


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
        ("English,Hinglish\nhi,namaste\nyes, please,haan\n", "csv:3: 3 cells in a table of 2"),
        ("English,Hinglish\nyes, please,haan\nno, thanks,nahi\n", "csv:2: 3 cells"),
        ("English,Hinglish,note\nhi,namaste,\nyes, please,haan,\n", "csv:3: 4 cells"),
        ('English,Hinglish\n"hello,namaste\nbye,alvida\nsize 5",paanch\n', "csv:2: .*join lines"),
        ('English,Hinglish\nhi,namaste\n"bye,alvida"\n', "csv:3: quotes join this row"),
        ("go,jao\n" + CLEAN, "csv:1: this row stands above the header"),
        ('{"English": "a", "Hinglish": "b"}\n{"English": "c", "Hinglish": ["d"]}', "csv:2: Hing"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, content)


def test_two_stray_quotes_swallow_no_rows(tmp_path, capsys):
    text = 'English\tHinglish\n"I go\tchala\nb\tc\nno target\nand back"\twapas\n'
    assert read(tmp_path, text) == [['"I go', "chala"], ["b", "c"], ['and back"', "wapas"]]
    assert "csv:4: no text" in capsys.readouterr().err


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


def test_an_older_run_gets_the_rows_that_it_had(tmp_path, capsys):
    text = 'go,jao\nEnglish,Hinglish\nyes, please,haan\n"hello,namaste\nsize 5",paanch\nok,theek\n'
    with reading_as(2):
        assert read(tmp_path, text) == [["hello,namaste\nsize 5", "paanch"], ["ok", "theek"]]
    assert capsys.readouterr().err.count("a new run would stop here") == 3


def test_records_without_a_key_are_counted(tmp_path, capsys):
    assert read(tmp_path, '{"English": "a", "Hinglish": "b"}\n{"English": "c"}\n7') == [["a", "b"]]
    assert "2 unusable rows" in capsys.readouterr().err
