"""Models share their compiled functions, and get the same bytes as if they did not."""

import os

import numpy as np
import pytest

import treadle
from tests.frontends.onnx.texts import parse
from treadle.artifact import cache
from treadle.codegen.object_cache import ObjectCache

FIRST = "(float[n] x) => (float[n] y) { y = Tanh(x) }"
SECOND = "(float[n] a, float[n] b) => (float[n] c, float[n] d) { c = Neg(a) d = Tanh(b) }"


def test_another_model_finds_a_kernel_under_another_name(tmp_path, monkeypatch):
    def compiled(folder, *texts):
        """The last model, and how many objects it added."""
        monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / folder))
        for text in texts:
            before = len([*(tmp_path / folder).rglob("*.object")])
            module = treadle.compile(parse(text))
        return module, len([*(tmp_path / folder).rglob("*.object")]) - before

    (after, few), (alone, many) = compiled("shared", FIRST, SECOND), compiled("own", SECOND)
    assert few == many - 1
    assert after._artifact.contents() == alone._artifact.contents()
    x = np.linspace(-2, 2, 37, dtype=np.float32)
    np.testing.assert_allclose(after.run({"a": x, "b": x})["d"], np.tanh(x), atol=1e-6)
    cache.clear()
    assert not [path for path in (tmp_path / "own").rglob("*") if path.is_file()]


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x[:-1] + b"!"])
def test_a_damaged_object_is_missing(tmp_path, damage):
    known = ObjectCache(str(tmp_path / "objects"), 1 << 20)
    known.put("abc", b"code")
    assert known.get("abc") == b"code"
    [path] = tmp_path.rglob("*.object")
    path.write_bytes(damage(path.read_bytes()))
    assert known.get("abc") is None


def test_the_least_recently_used_goes_and_nothing_too_large_comes(tmp_path):
    known = ObjectCache(str(tmp_path / "objects"), 256 * 250)
    for key in ("aa1", "aa2"):
        known.put(key, bytes(100))
        os.utime(next(tmp_path.rglob(f"{key}.*")), (0, 0))
    known.get("aa1")
    known.put("aa3", bytes(100))
    known.put("aa4", bytes(250))
    assert {path.stem for path in tmp_path.rglob("*.object")} == {"aa1", "aa3"}


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    known = ObjectCache(str(tmp_path / "missing" / "objects"), 1 << 20)
    known.put("abc", b"code")
    assert known.get("abc") is None and not any(tmp_path.iterdir())
