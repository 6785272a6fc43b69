"""A workbook gives the text that was typed into it, or a message that names the cell."""

import zipfile
from datetime import date

import openpyxl
import pytest

from nemo_rl.data.formats import excel_files
from nemo_rl.errors import UserError
from tests.reading import read

HEADER = ["input", "output"]


@pytest.fixture
def workbook(tmp_path):
    def write(*sheets, shown_as=None, edits=()):
        """`shown_as` formats B2, and `edits` replace text in the XML as other programs write it."""
        book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
        for rows in sheets:  # The first sheet stays empty.
            sheet = book.create_sheet()
            for row in rows:
                sheet.append(row)
            if shown_as:
                sheet["B2"].number_format = shown_as
        book.save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name).decode() for name in archive.namelist()}
        for old, new in edits:
            assert any(old in text for text in parts.values())
            parts = {name: text.replace(old, new) for name, text in parts.items()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in parts.items():
                archive.writestr(name, text)
        return path

    return write


@pytest.mark.parametrize(
    ("value", "shown_as", "text"),
    [
        ("007", None, "007"),
        (7, "000", "007"),
        (1234.0, "#,##0.00", "1234"),
        (1.1 * 3, None, "3.3"),
        (1e-7, None, "0.0000001"),
        (5, '0 "m/s"', "5"),
        (True, None, "True"),
        ("a_x000D_\nb", None, "a\nb"),
        (date(2020, 1, 31), "yyyy-mm-dd", "2020-01-31"),
    ],
)
def test_a_cell_becomes_the_text_that_was_typed(workbook, value, shown_as, text):
    path = workbook([HEADER, ["a", value]], shown_as=shown_as)
    assert read(path) == [{"input": "a", "output": text}]


@pytest.mark.parametrize(
    ("value", "shown_as", "cause"),
    [
        (date(2024, 1, 2), "d-mmm", "the date or time 2024-01-02"),
        (0.5, "0%", "0.5 but shows it as a percentage"),
        (0.5, "# ?/?", "0.5 but shows it as a percentage or a fraction"),
        (12345678901234567890, None, ".* only 15 digits"),
        ("#DIV/0!", None, "the error #DIV/0!"),
        ("=1+1", None, r"the formula =1\+1 with no saved result"),
    ],
)
def test_an_ambiguous_cell_is_named_if_its_column_is_read(workbook, value, shown_as, cause):
    with pytest.raises(UserError, match=rf"row 2: cell B2 \(output\) holds {cause}"):
        read(workbook([HEADER, ["a", value]], shown_as=shown_as))
    path = workbook([["input", "note", "output"], ["a", value, 1]], shown_as=shown_as)
    assert read(path) == [{"input": "a", "output": "1"}]


def test_a_formula_gives_its_saved_result_but_not_a_placeholder(workbook):
    rows, zero = [HEADER, ["a", 1], ["b", "=1-1"]], ("</f><v />", "</f><v>0</v>")
    path = workbook(rows, edits=[zero, ('fullCalcOnLoad="1"', "")])
    assert [row["output"] for row in read(path)] == ["1", "0"]
    with pytest.raises(UserError, match="with no saved result"):
        read(workbook(rows, edits=[zero]))


def test_titles_notes_second_headers_and_a_wrong_size_lose_no_row(workbook):
    rows = [[None, "Sums"], [], [None, *HEADER], [None, "a", 1], [], ["Output", "Input"], [2, "b"]]
    path = workbook([["Made in May"]], rows, edits=[('ref="A1:C7"', 'ref="A1:A1"')])
    assert read(path) == [{"input": "a", "output": "1"}, {"input": "b", "output": "2"}]


@pytest.mark.parametrize("other", [[HEADER, ["b", 2]], [["b", 2], ["c", 3]]])
def test_a_second_table_is_refused(workbook, other):
    with pytest.raises(UserError, match="more than one sheet: 'Sheet1' and 'Sheet2'"):
        read(workbook([HEADER, ["a", 1]], other))


@pytest.mark.parametrize("other", [[HEADER, ["b", 2]], [["Sums"], ["input"], [], ["b"]]])
def test_a_narrower_table_with_an_expected_column_is_refused(workbook, other):
    with pytest.raises(UserError, match="more than one sheet: 'Sheet1' and 'Sheet2'"):
        read(workbook([["id", *HEADER], [1, "a", 1]], other))


def test_a_sheet_that_describes_the_columns_is_left_out(workbook, caplog):
    notes = [["input", "the sum"], ["id", "its number"], ["output", "its result"]]
    assert read(workbook([["id", *HEADER], [1, "a", 1]], notes)) == [{"input": "a", "output": "1"}]
    assert "left out the sheet 'Sheet2'" in caplog.text


def test_a_workbook_past_the_limit_is_refused(workbook, monkeypatch):
    monkeypatch.setattr(excel_files, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to more than"):
        read(workbook([HEADER, ["a", 1]]))
