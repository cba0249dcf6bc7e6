import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradbook.terminal import CommandError
from gradbook.verify.text import read_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
WESTERN = [
    "A naïve café — “quoted”.\nThe second line.\n",
    *["a", "Hi", "é", "£5", "abcd", "café\n", "ÀÉÎÕÜ ¿¡ ™©®", "+AGE- b"],
    "def f(x):\n\treturn {x: [1, 2]}  # ½ ± ¼\n",
    "\x1b[0m a colour, a form feed\x0c and the end of a DOS file\x1a",
    "# coding: cp1251\nÉté\n",
    '<meta charset="windows-1252">é',
    "x = 1; " * 3000 + "é",
]
OTHER = ["Привет, мир\n", "日本語のテキスト、です。\n", "あい うえお\n", "नमस्ते दुनिया\n", "😀 ok", "α = β²\n"]


def read(folder, data):
    (folder / "text").write_bytes(data)
    return read_text(folder / "text")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"], ids=repr)
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    texts = WESTERN + OTHER * (encoding in UNICODE)
    assert [read(tmp_path, text.replace("\n", newline).encode(encoding)) for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32-be"])
def test_a_big_endian_byte_order_mark(tmp_path, encoding):
    texts = [*WESTERN, *OTHER, "日本語"]
    assert [read(tmp_path, ("\ufeff" + text).encode(encoding)) for text in texts] == texts


@settings(max_examples=150)
@given(
    st.text("ab Z9.,{}<\t\néüñß£€—“”", min_size=1).filter(str.strip), st.sampled_from([*UNICODE, "cp1252"])
)
def test_any_short_text(tmp_path, text, encoding):
    assert read(tmp_path, f"{text} x".encode(encoding)) == f"{text} x"


@pytest.mark.parametrize("stray", ["\0", "\b", "\1\0"], ids=repr)
def test_a_stray_control_character_in_utf_8_is_kept(tmp_path, stray):
    text = f"A scraped page{stray} goes on. " + "It has more words. " * 10
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1", "not text"),
        (b"\x1f\x8b\x08\x01\x02\x03", "not text"),
        (bytes(64), "not text"),
        ("no mark".encode("utf-16-le"), "no byte-order mark"),
        ("cut short".encode("utf-16")[:-1], "not text"),
    ],
    ids=[
        "nothing",
        "blank",
        "picture",
        "gzip",
        "zeros",
        "unmarked-utf-16",
        "damaged-utf-16",
    ],
)
def test_a_file_with_no_text_is_refused(tmp_path, content, message):
    with pytest.raises(CommandError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    [
        ("Über die Brücke. " * 9 + "é").encode()[:-1],
        ("Über die Brücke. " * 9).encode("utf-8-sig") + b"caf\xe9 ",
        ("Привет, мир. " * 9).encode("cp1251"),
        ("你好,世界。" * 9).encode("gbk"),
        ("日本語のテキスト、です。" * 9).encode("shift_jis"),
    ],
    ids=["cut", "stray", "cp1251", "gbk", "shift_jis"],
)
def test_a_file_that_windows_1252_would_garble_is_refused(tmp_path, content):
    with pytest.raises(CommandError, match="damaged UTF-8, or is in another encoding"):
        read(tmp_path, content)


@pytest.mark.parametrize("line", ["A ação das crianças é só.", "Hyvää päivää, mitä?", "« Un été à Paris »"])
def test_western_text_with_accents_side_by_side_is_not_refused(tmp_path, line):
    assert read(tmp_path, (line * 50).encode("cp1252")) == line * 50
