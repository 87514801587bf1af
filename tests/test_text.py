import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtcmp._core.inputs.text import parse_json, read_text
from trtcmp._util.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def read(tmp_path, data, max_bytes=1000):
    (tmp_path / "file").write_bytes(data)
    return read_text(tmp_path / "file", "recipe", max_bytes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("first", ["café 猫", "一只猫", "“a”", "кот", "🦊"])
def test_every_unicode_encoding_and_line_end(tmp_path, encoding, mark, first):
    assert read(tmp_path, f"{mark}{first}\r\na red 🦊\rc\n".encode(encoding)) == f"{first}\na red 🦊\nc\n"
    shortest = "a" if mark or encoding == "utf-8" else "a cat"  # with no mark, it takes a few to tell
    assert read(tmp_path, f"{mark}{shortest}".encode(encoding)) == shortest


def test_joined_files_and_markdown_fences_keep_their_line_numbers(tmp_path):
    assert read(tmp_path, "\ufeffa\n\ufeffb\n\x1a".encode()) == "a\nb\n"
    assert read(tmp_path, b"\n```json\n{}\n```\n") == "\n\n{}\n"


def test_home_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "é b.txt").write_text("x")
    assert read_text(Path("~/é b.txt"), "recipe", 1) == "x"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\ncafé\n".encode("cp1252"), "line 2: byte 0xe9 is not UTF-8"),
        ("一只猫在草地上".encode("gbk"), "line 1: byte 0x.. is not UTF-8"),
        ("a\nb".encode("utf-16")[:-1], "line 2: byte 0x62 is not UTF-16"),
        (b"one\ntwo\nthree\x00", "line 3: .* control character"),
        (b"PK\x03\x04", "workbook"),
        ("cat".encode("utf-16-le"), "control character. Save the file as plain text in UTF-8"),
        (b"x" * 1001, "limit of 1,000 bytes"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(InputError, match=r"^Recipe .*absent does not exist"):
        read_text(tmp_path / "absent", "recipe", 10)
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path, "recipe", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n"b" 2}', "line 2, column 5"),
        ('{"a": {"b": 1},\n"b": 2,\n"\\u0061": 3}', 'duplicate key "a" at line 3'),
        ("[1,\nNaN]", "line 2"),
        ('"\udcff"', "not valid JSON"),
        ("[-Infinity]", "line 1"),
        ("9" * 5000, "out of range"),
        ("[" * 100_000, "recursion limit"),
        ('"\\ud83d"', "hex escape"),
        ('["\\x", ' + "[" * 100_000, "line 1, column 4"),
        ("", "EOF"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_json_errors_name_the_line(text, message):
    with pytest.raises(InputError, match=message):
        parse_json(text, "Recipe")


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
strings = st.text('a"\\[]{}:é🦊\n', max_size=6) | st.just("NaN")
values = st.recursive(scalars | strings, lambda inner: st.lists(inner) | st.dictionaries(strings, inner))


@seeded
@given(values, st.booleans())
def test_valid_json_comes_back(value, escaped):
    assert parse_json(json.dumps(value, ensure_ascii=escaped, indent=1), "Recipe") == value


@seeded
@given(st.text('[]{}":,\\1e-. \nNa', max_size=12))
def test_any_text_gives_its_value_or_a_line(text):
    try:
        value = parse_json(text, "Recipe")
    except InputError as error:
        assert " at line " in str(error)
    else:
        assert value == json.loads(text)
