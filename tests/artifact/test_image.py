import errno
import fcntl
import io
import os
import threading

import numpy as np
import pytest

from treadle.artifact.image import Image

MIB = 1 << 20


@pytest.mark.parametrize("lack", [None, "room", "threads", "direct writes"])
def test_memory_and_disk_hold_what_a_file_would(tmp_path, monkeypatch, lack):
    def no_thread(_):
        raise RuntimeError("can't start new thread")

    def not_direct(descriptor, command, flags=0, usual=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return usual(descriptor, command, flags)

    if lack == "threads":
        monkeypatch.setattr(threading.Thread, "start", no_thread)
    if lack == "direct writes":
        monkeypatch.setattr(fcntl, "fcntl", not_direct)
    random, expected = np.random.default_rng(0), io.BytesIO()
    # Some go back over pages that have been sent, and one leaves a hole.
    writes = (0, 99), (99, 11 * MIB), (5 * MIB + 1, 7), (12 * MIB, 9 * MIB + 3), (MIB, 2 * MIB)
    with open(tmp_path / "copy", "wb") as file, Image(file.fileno()) as image:
        image.reserve(0 if lack == "room" else 21 * MIB)
        for offset, size in (*writes, (21 * MIB, 500), (0, 30)):
            data = random.bytes(size)
            for each in (image, expected):
                each.seek(offset)
                each.write(data)
        image.finish_copy()
    assert image.contents() == expected.getvalue() == (tmp_path / "copy").read_bytes()
    assert not any(each.name == "treadle-helper" for each in threading.enumerate())
