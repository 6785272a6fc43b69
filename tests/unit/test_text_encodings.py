"""A text file is read in the encoding that it was saved in, or refused. It is never garbled."""

import json

import pytest

from nemo_rl.errors import UserError
from nemo_rl.files import read_json, read_text
from tests.reading import read

PLAIN = "What is two plus two?,4\n"


def saved(folder, content, name="a.txt"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("prompt", ["plain", "Café “crème” costs 5 €"])
def test_data_files_give_the_same_rows_in_every_encoding(tmp_path, encoding, prompt):
    row = {"input": prompt, "output": "007"}
    files = {
        "a.csv": f"input,output\r\n{prompt},007\r\n",
        "a.txt": f"input\toutput\r\n{prompt}\t007\r\n",
        "a.jsonl": json.dumps(row, ensure_ascii=False) + "\n",
        "a.json": json.dumps([row], ensure_ascii=False),
    }
    for name, text in files.items():
        assert read(saved(tmp_path, text.encode(encoding), name)) == [row]


@pytest.mark.parametrize("word", ["é", "café", "Müller", "¿Cuánto?", "naïve", "5 €", "20°C", "½"])
def test_one_accent_is_enough_for_windows_1252(tmp_path, word, caplog):
    text = f"input,output\n1,{word}"
    assert read_text(saved(tmp_path, text.encode("cp1252"))) == text
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize("prompt", ["Un stylo à {} €", "Quanto è {} × 7?", "Quanto é {} ÷ 7?"])  # noqa: RUF001
def test_rows_that_repeat_a_symbol_are_windows_1252(tmp_path, prompt, count):
    text = "input,output\n" + "".join(f"{prompt.format(number)},1\n" for number in range(count))
    assert read_text(saved(tmp_path, text.encode("cp1252"))) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("place", [2**17 - 1, 2**17, 2**18 - 1, 1_000_000])
def test_the_first_accent_may_be_anywhere(tmp_path, encoding, place):
    text = (PLAIN * 50_000)[: place - 4] + " café\n" + PLAIN * 6000
    assert read_text(saved(tmp_path, text.encode(encoding))) == text


@pytest.mark.parametrize(
    "text",
    [
        "\x1b[31mé\x1b[0m",
        "~{ab~}",
        "a+AGE-b",
        "<meta charset=cp1252>é",
        "%PDF-1 é",
        "cafÃ©",
        "你好",
    ],
)
def test_valid_utf8_is_always_read_as_utf8(tmp_path, text):
    assert read_text(saved(tmp_path, text.encode())) == text


def test_a_zero_byte_in_a_cell_does_not_make_a_file_utf16(tmp_path):
    file = saved(tmp_path, b"input,output\na\0b,1\n", "a.csv")
    assert read(file) == [{"input": "a\0b", "output": "1"}]


def test_a_prompt_with_no_ascii_is_read_as_utf16_by_its_bom(tmp_path):
    assert read_text(saved(tmp_path, "请逐步思考".encode("utf-16"))) == "请逐步思考"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет", "cp1251"), ("你好", "gbk"), ("こんにちは", "cp932"), ("Πόσο κάνει", "cp1253")],
)
def test_another_code_page_is_refused_with_its_line(tmp_path, text, encoding):
    file = saved(tmp_path, f"{PLAIN * 30}{text},1\n".encode(encoding))
    with pytest.raises(UserError, match=r"line 31 is not UTF-8 text near .* save it as UTF-8"):
        read_text(file)


@pytest.mark.parametrize("gap", [0, 20_000])
@pytest.mark.parametrize(
    "encodings", [("utf-8", "cp1252"), ("cp1252", "utf-8"), ("cp1252", "utf-16")]
)
def test_joined_files_in_two_encodings_are_refused(tmp_path, encodings, gap):
    first, second = ("Un café très cher\n".encode(encoding) for encoding in encodings)
    with pytest.raises(UserError, match="is not UTF-8 text"):
        read_text(saved(tmp_path, first + PLAIN.encode() * gap + second))


def test_a_models_json_is_never_guessed_at(tmp_path):
    with pytest.raises(UserError, match="is not UTF-8 text"):
        read_json(saved(tmp_path, '{"name": "café"}'.encode("cp1252")))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Ile wynosi połowa dziesięciu? Odpowiedź to pięć, a reszta jest błędna", "cp1250"),
        ("Beş ile altının toplamı kaçtır? Doğru yanıtı aşağıya yazın", "cp1254"),  # noqa: RUF001
        (
            "Quelle est la moitié de la quantité déjà payée?,1\n"
            "Un élève a résolu le problème précédent,2\n"
            "Vérifiez le résultat après la deuxième étape,3\n"
            "Écrivez la réponse à côté du numéro",
            "mac-roman",
        ),
    ],
)
def test_another_latin_code_page_is_not_read_as_windows_1252(tmp_path, text, encoding):
    with pytest.raises(UserError, match="save it as UTF-8"):
        read_text(saved(tmp_path, f"input,output\n{text},1\n".encode(encoding)))
