"""Users' text files, in every encoding and line ending."""

import codecs

import pytest

from headrace.config.text_file import UNREADABLE, open_user_text, read_user_text
from headrace.errors import StartupError

TEXT = "name: é界😀\u2028\ufffd\n\nport: 1\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, bom, ending):
    (path := tmp_path / "file").write_bytes((bom + TEXT.replace("\n", ending)).encode(encoding))
    assert read_user_text(path) == TEXT


@pytest.mark.parametrize(
    "content",
    [
        b"one\ntwo\xe7\x95\nthree\n",
        codecs.BOM_UTF16_LE + "one\ntwo\ud83d\nthree\n".encode("utf-16-le", "surrogatepass"),
    ],
)
def test_bytes_that_are_not_text_spoil_only_their_own_line(tmp_path, content):
    (path := tmp_path / "file").write_bytes(content)
    with open_user_text(path) as file:
        assert list(file) == ["one\n", f"two{UNREADABLE}\n", "three\n"]
    with pytest.raises(StartupError, match=r"Line 2 of .* UTF-8"):
        read_user_text(path)


def test_an_empty_file_is_empty_and_a_missing_one_is_named(tmp_path):
    (tmp_path / "empty").touch()
    assert read_user_text(tmp_path / "empty") == ""
    for path in (tmp_path / "missing", tmp_path):
        with pytest.raises(StartupError, match=f"Cannot read {path}"):
            read_user_text(path)
