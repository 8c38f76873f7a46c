"""Compiling in other processes: the same bytes every time, and a clear report of a failure."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.loop_texts import PROGRAMS
from tests.support.loops import gemm, launcher
from treadle.codegen import processes
from treadle.codegen.workers import Workers
from treadle.errors import InternalError
from treadle.ir.parser import parse
from treadle.ir.text import show
from treadle.targets import parse_target

TARGET = parse_target("x86-64-v3")
KERNEL = gemm(2, 2, 8)


@pytest.fixture(autouse=True)
def _keep_reproducers_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def process_ids(workers):
    return [process.popen.pid for process in workers._pool._processes]


def test_objects_do_not_depend_on_the_workers_or_the_order():
    functions = [each for text in PROGRAMS.values() for each in parse(text)]
    functions += [KERNEL, launcher(KERNEL, 3)]
    progress = []
    with Workers(1) as one, Workers(2) as two:
        forward = one.submit(functions, TARGET, "default")
        backward = two.submit(functions[::-1], TARGET, "default", want_text=True)
        plain, annotated = forward.result(lambda *step: progress.append(step)), backward.result()
        assert one.submit([], TARGET, "default").result() == []
    assert [each.name for each in plain] == [each.name for each in functions]
    assert [each.code for each in plain] == [each.code for each in annotated[::-1]]
    assert progress == sorted(progress)
    assert progress[-1] == (len(functions), len(functions))
    assert "llvm.fmuladd" in annotated[1].llvm_ir
    assert "vfmadd" in annotated[1].assembly


def test_an_abort_in_llvm_is_reported_and_the_workers_go_on():
    text = """
def broken(x: global_f32):
    # from "Relu 'layer1'"
    store(x, 0, intrinsic("llvm.aarch64.neon.frecpe.v4f32", f32x4, load(x, 0, 4)))
"""
    [broken] = parse(text)
    with Workers(1) as workers:
        with pytest.raises(InternalError, match=r"broken \(from Relu 'layer1'\)") as raised:
            workers.submit([broken], TARGET, "default").result()
        assert workers.submit([KERNEL], TARGET, "default").result()[0].code.startswith(b"\x7fELF")
    assert "died (Aborted)" in str(raised.value) and "Cannot select" in str(raised.value)
    folder = Path(re.search(r"files in (.*)\.$", str(raised.value))[1])
    assert (folder / "kernel.tir").read_text() == show(broken)
    assert "frecpe" in (folder / "kernel.ll").read_text()


def test_a_killed_worker_is_replaced_and_invalid_ir_is_reported():
    with Workers(1) as workers:
        [process] = process_ids(workers)
        os.kill(process, signal.SIGKILL)
        os.waitid(os.P_PID, process, os.WEXITED | os.WNOWAIT)
        assert workers.submit([KERNEL], TARGET, "default").result()[0].name == KERNEL.name
        invalid = parse("def invalid(x: global_f32):\n    store(x, 0, i32(1))")
        with pytest.raises(InternalError, match="the value is i32, but must be f32"):
            workers.submit(invalid, TARGET, "default").result()


def test_an_interrupt_leaves_no_process_and_no_one_waiting():
    with pytest.raises(KeyboardInterrupt), Workers(2) as workers:
        processes = process_ids(workers)
        pending = workers.submit([KERNEL] * 50, TARGET, "default")
        raise KeyboardInterrupt
    for process in processes:
        with pytest.raises(ChildProcessError):
            os.waitpid(process, os.WNOHANG)
    with pytest.raises(InternalError, match="stopped"):
        pending.result()


def test_a_worker_waits_a_while_for_the_next_compile_and_a_fork_leaves_it_alone(monkeypatch):
    with Workers(1) as workers:
        [first] = process_ids(workers)
    child = multiprocessing.get_context("fork").Process(target=compile_elsewhere, args=(first,))
    child.start()
    child.join()
    assert child.exitcode == 0
    monkeypatch.setattr(processes, "_WAITING_SECONDS", 0.01)
    with Workers(1) as workers:
        assert workers.submit([KERNEL], TARGET, "default").result()
        assert process_ids(workers) == [first]
    processes.spares._timer.join()
    with pytest.raises(ChildProcessError):
        os.waitpid(first, os.WNOHANG)


def compile_elsewhere(not_in):
    with Workers(1) as workers:
        assert workers.submit([KERNEL], TARGET, "default").result()
        assert process_ids(workers) != [not_in]


def test_what_was_started_early_is_compiled_once():
    with Workers(1) as workers:
        [process] = workers._pool._processes
        before = process.calls
        workers.start_early([KERNEL], TARGET, "default")
        [early] = workers.submit([KERNEL], TARGET, "default").result()
        assert process.calls == before + 1
        assert [early] == workers.submit([replace(KERNEL)], TARGET, "default").result()


def test_a_worker_does_without_numpy():
    program = "import sys, treadle.codegen.worker; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_workers_run_neither_the_script_nor_the_current_directory(tmp_path):
    (tmp_path / "pickle.py").write_text("raise SystemExit('shadowed')")
    script = tmp_path / "elsewhere" / "script.py"
    script.parent.mkdir()
    script.write_text("""
from treadle.codegen.workers import Workers
from treadle.ir.nodes import Function
from treadle.targets import parse_target
with Workers(1) as workers:
    print(workers.submit([Function("f", (), ())], parse_target("cpu"), "fast").result()[0].name)
""")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("f\n", "")
