"""Memory that has gone unused is given back. A process of its own has nothing else to count."""

import subprocess
import sys

PROGRAM = '''
import os, threading, time
import numpy as np, onnx, treadle
from treadle.runtime import sweeper

module = treadle.compile(onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["": 17]>
    g (float[n, 1] a, float[1, n] b) => (float[n, 1] y, float[n, n] large) {
        product = MatMul(a, b)
        large = Softmax(product)
        again = Softmax<axis = 0>(product)
        y = MatMul(again, a)
    }"""))

def run(n):
    y = module.run({"a": np.ones((n, 1), "f4"), "b": np.ones((1, n), "f4")})["y"]
    np.testing.assert_allclose(y, 1, rtol=1e-3)

def megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20

run(8)
assert not any(each.name == "treadle-sweeper" for each in threading.enumerate())
start = megabytes()
'''


def check(steps):
    subprocess.run([sys.executable, "-c", PROGRAM + steps], check=True, timeout=120)


def test_what_is_in_use_stays_and_the_rest_goes():
    check("""
sweeper.PERIOD_SECONDS = 1000
for _ in range(3):
    run(3500)
    sweeper.sweep()
    assert megabytes() > start + 85
run(8)
sweeper.sweep()
assert megabytes() < start + 20
run(3500)
""")


def test_an_idle_process_shrinks_and_so_does_its_child():
    check("""
def shrinks():
    run(3500)
    while megabytes() > start + 20:
        time.sleep(0.02)

sweeper.PERIOD_SECONDS = 0.05
shrinks()
if not os.fork():
    import signal
    signal.alarm(60)
    shrinks()
    os._exit(0)
assert os.wait()[1] == 0
""")


def test_large_blocks_are_reused_and_outgrown_ones_are_not_kept():
    check("""
import resource

module = treadle.compile(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 17]>
    g (float[n] x) => (a, b, c, d, e, f) { a = Neg(x)  b = Abs(x)  c = Relu(x)  d = Floor(x)
        e = Ceil(x)  f = Concat<axis = 0>(x, x, x) }'''), threads=1)
x = np.ones(1 << 20, "f4")

def faults_of(n):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert module.run({"x": x[:n]})["f"].size == 3 * n
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

faults_of(600_000)
start = megabytes()
for n in range(600_000, len(x), 20_000):
    faults_of(n)
assert megabytes() < start + 30
assert min(faults_of(len(x)) for _ in range(4)) == 0
""")
