"""The header of a CSV file is found, whatever its delimiter and whatever is above or below it."""

import csv
import io
import json
import random

import pytest

from nemo_rl.errors import UserError
from tests.reading import read

A, B = {"input": "a", "output": "1"}, {"input": "b", "output": "2"}
PIECES = ["a", ", ", ";", "\t", "|", "\n", '"', "'", "\\", "é", "  ", "f(i=0;i<3;)", "input"]


def rows_of(folder, text, name="a.csv", **source):
    (folder / name).write_bytes(text.encode())
    return read(folder / name, **source)


def test_any_cells_come_back_under_any_delimiter_and_title(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        cells = [f"<{''.join(rng.choices(PIECES, k=5))}>" for _ in range(3)]
        rows = [{"input": cell, "output": cell} for cell in cells]
        names = ["input", "output", *rng.sample(["", "a;b;c;d", "x, y", "two\nlines"], 2)]
        rng.shuffle(names)
        delimiter, text = rng.choice(",;\t|"), io.StringIO()
        titles = ["", "Sums\n", '5" disks, 2024\n\n', "Input\n", f"sep={delimiter}\n"]
        text.write(rng.choice([*titles, f"Sums{delimiter * 3}\n"]))
        writer = csv.DictWriter(text, names, delimiter=delimiter, quoting=rng.randrange(2))
        writer.writeheader()
        writer.writerows(rows)
        copies = rng.randint(1, 2)
        assert rows_of(tmp_path, f"\ufeff{text.getvalue()}" * copies) == rows * copies


@pytest.mark.parametrize(("name", "cell"), [("a.csv", "a;b|c\td"), ("a.tsv", "a, b; c")])
def test_a_file_of_one_column_is_not_split(tmp_path, name, cell):
    rows = rows_of(tmp_path, f"Notes\nq\n{cell}\n{cell}\nQ\n", name, input_key="q", output_key="q")
    assert [row["input"] for row in rows] == [cell, cell, "Q"]


def test_a_title_is_announced(tmp_path, caplog):
    assert rows_of(tmp_path, "Sums\n\nq,r\na,1\n", input_key="q", output_key="r") == [A]
    assert "line 3 is the header; left out 1 line(s) above it" in caplog.text


@pytest.mark.parametrize(
    "second",
    [
        "output,input\n2,b\n",
        '\ufeff"OUTPUT","Input"\n2,b\n',
        "id,output,input\n7,2,b\n",
        "\ufeffb,2\n",
    ],
)
def test_a_joined_files_rows_follow_its_own_header(tmp_path, second):
    assert rows_of(tmp_path, f"input,output\na,1\n{second}") == [A, B]


@pytest.mark.parametrize("joint", ["\n\ufeff", "\ufeff", "", "\n\ufeff\n"])
def test_joined_json_files_give_the_rows_of_both(tmp_path, joint):
    assert rows_of(tmp_path, json.dumps(A) + joint + json.dumps(B), "a.jsonl") == [A, B]
    assert rows_of(tmp_path, json.dumps([A]) + joint + json.dumps([B]), "a.json") == [A, B]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input,output\na,1\nquestion,answer\nb,2\n", "line 3 looks like the header of a joined"),
        ("a,1\nb,2\ninput,output\nc,3\n", "line 1 above it looks like part of a table"),
        ("question,answer\ntext,1\nb,2\n", "line 1 above it looks like part of a table"),
        ("question;answer\na;1\n", "'question', 'answer'"),
        ("input;output\na;1,234\n", "line 2: the answer '1,234' may have a decimal comma"),
        ("input;Output\na;-1.234,5\n", "the answer '-1.234,5' may have a decimal comma"),
        ("input\toutput\na\t1,5\n", "the answer '1,5' may have a decimal comma"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_place(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        rows_of(tmp_path, text)


@pytest.mark.parametrize(
    ("delimiter", "answer"), [(",", "1,5"), (";", "1, 5"), (";", "(1,5)"), ("\t", "1,234")]
)
def test_a_comma_that_is_no_decimal_mark_stays(tmp_path, delimiter, answer):
    text = f'input{delimiter}output\n"Is 1,5 odd?"{delimiter}"{answer}"\n'
    assert rows_of(tmp_path, text) == [{"input": "Is 1,5 odd?", "output": answer}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt;completion\nhalf of 3;1,500\n", "the answer '1,500' may have a decimal comma"),
        ("Part 1,2023\n{H}a,1\nPart 2,2024\n{H}b,2\n", "line 4 may be a row, or the title"),
        ("Sums\nBy,Al\n\n{H}a,1\nBy,Bo\nSums\n{H}b,2\n", "line 6 may be a row, or the title"),
        ("{H}a,1\nPart 2,\n{H}b,2\n", "line 3 may be a row, or the title"),
        ("{H}a,1\nTotal,1\n{H}b,2\n", "line 3 looks like a row of totals"),
        ("Sums\n{H}a,1\nTotal,1\nSums\n{H}b,2\n", "line 4 looks like a row of totals"),
        ('input\toutput\n"A 5 nail?\t5\nA nail is 7"\t7\n', "line 2 opens a quote that closes"),
    ],
)
def test_what_may_be_no_row_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        rows_of(tmp_path, text.format(H="input,output\n"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Part 1\n", "Part 2\n"),
        ("Part 1,\n", "Part 2,\n,\n"),
        ("", "Part 2\n"),
        ("Part 1\n", ""),
        ("Sums\nPart 1\n", "Sums\nPart 2\n"),
        ("Sums,2024\n", "Sums,2024\n"),
    ],
)
def test_a_joined_files_title_is_left_out_and_the_row_above_kept(tmp_path, caplog, first, second):
    assert rows_of(tmp_path, f"{first}input,output\na,1\n{second}output,input\n2,b\n") == [A, B]
    assert ("left out ['Part 2']" in caplog.text) == ("Part 2" in second)


@pytest.mark.parametrize("prompt", ['"Two" is how many?', '"Open', 'A 7" nail', '"a" or "b"'])
def test_quotes_are_text_in_a_tsv_that_only_fits_so(tmp_path, prompt):
    rows = rows_of(tmp_path, f"input\toutput\n{prompt}\t2\na\t1\n", "a.tsv")
    assert rows == [{"input": prompt, "output": "2"}, A]


def test_excels_quoted_tsv_keeps_its_line_breaks_and_quotes(tmp_path):
    rows = rows_of(tmp_path, 'input\toutput\n"a\n""b"""\t"1\n2"\n"""Two"""\t2\n', "a.tsv")
    assert rows == [{"input": 'a\n"b"', "output": "1\n2"}, {"input": '"Two"', "output": "2"}]
