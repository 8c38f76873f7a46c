"""Loop IR files, as editors save them."""

import pytest

from treadle.debug.loop_files import read_functions
from treadle.errors import ModelError
from treadle.ir.text import show

TEXT = "# é\ndef nothing():\n    return\n"


def test_a_byte_order_mark_and_line_endings_make_no_difference(tmp_path):
    (plain := tmp_path / "plain.tir").write_bytes(TEXT.encode())
    (marked := tmp_path / "marked.tir").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert show(read_functions(str(marked))) == show(read_functions(str(plain)))


def test_another_encoding_is_named_as_the_cause(tmp_path):
    (path := tmp_path / "wide.tir").write_bytes(TEXT.encode("utf-16"))
    with pytest.raises(ModelError, match="line 1 is not UTF-8 text"):
        read_functions(str(path))
