"""A product that is 1e-10 shows that a subnormal operand was kept, and 0 that it was flushed."""

import signal

import numpy as np
import pytest

from tests.support.graphs import artifact_of, model_of, runners
from treadle.graph import ops
from treadle.targets import parse_target

pytestmark = pytest.mark.skipif(
    not parse_target("cpu").triple.startswith("x86_64"), reason="only x86 flushes"
)

TINY = np.float32(1e-40)


def is_kept_here():
    return bool(TINY * np.float32(1e30) > 0)


def test_products_flush_on_every_thread_and_leave_each_as_it_was():
    def model(x):
        by_tiny = ops.matmul(ops.add(x, 1e30), ops.constant(np.full((64, 64), TINY)))
        return by_tiny, ops.mul(x, 1e30), ops.elementwise("log", ops.mul(x, 2)), ops.maximum(x, 0)

    x = np.full((4096, 64), TINY)
    default, strict = (
        runners(artifact_of(model_of(model, x), math=math), [3])[0]
        for math in ("default", "strict")
    )
    for run, is_kept in ((default, False), (strict, True)) * 3:
        weighted, scaled, logarithm, same = run({"x0": x}).values()
        np.testing.assert_allclose(weighted, 64e-10 * is_kept, rtol=1e-4)
        np.testing.assert_allclose(scaled, 1e-10 * is_kept, rtol=1e-4)
        np.testing.assert_allclose(logarithm, np.log(2e-40), rtol=1e-6)
        np.testing.assert_array_equal(same, x)
        assert is_kept_here()


def test_a_signal_handler_and_the_caller_of_a_stopped_run_keep_subnormal_numbers():
    def endless(x):
        return ops.reduce_all(ops.mul(*[ops.broadcast_to(x, (1 << 20, *x.shape))] * 2), "max")

    def handler(*_):
        raise TimeoutError(is_kept_here())

    x = np.ones(1 << 18, np.float32)
    (run,) = runners(artifact_of(model_of(endless, x)), [1])
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        with pytest.raises(TimeoutError, match="True"):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            run({"x0": x})
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert is_kept_here()
