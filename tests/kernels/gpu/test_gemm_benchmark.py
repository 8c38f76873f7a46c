import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import gpu_gemm
from tests.support import needs
from treadle.targets import installed


def test_it_says_when_there_is_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(installed, "amd_chips", list)
    monkeypatch.setattr(installed, "nvidia_chips", list)
    assert gpu_gemm.main([]) == 1
    assert "Nothing was measured: this machine has no AMD or NVIDIA GPU" in capsys.readouterr().err


def test_the_simulator_beside_a_stand_in_for_the_blas(monkeypatch):
    def gemm(handle, turn_a, turn_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
        assert (turn_a.value, turn_b.value, alpha._obj.value, beta._obj.value) == (0, 0, 1, 0)

        def column_major(address, leading, columns):
            pointer = ctypes.cast(address, ctypes.POINTER(type(alpha._obj)))
            return np.ctypeslib.as_array(pointer, (columns.value, leading.value)).T

        column_major(c, ldc, n)[:] = column_major(a, lda, k) @ column_major(b, ldb, n)

    library = SimpleNamespace(cublasCreate_v2=lambda _: 0, cublasSgemm_v2=gemm, cublasDgemm_v2=gemm)
    monkeypatch.setattr(gpu_gemm, "_open_library", lambda *_: library)
    table = gpu_gemm.measure("sm_80", [24], repeat=1, device_name="sim")
    assert (len(table.rows), table.missed) == (2, [])


@pytest.mark.gpu
def test_products_agree_with_the_blas_on_a_real_gpu():
    chips = installed.amd_chips() or installed.nvidia_chips() or pytest.skip("needs a GPU")
    try:
        assert not gpu_gemm.measure(chips[0], [100, 1024], repeat=1).missed
    except gpu_gemm.Unavailable as error:
        needs.missing(str(error))
