"""The `treadle` command, as a user types it."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontends.onnx.texts import parse
from tests.support import needs
from tests.support.linear import BIAS, WEIGHTS, linear


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(linear(), "model.onnx")


def test_compile_then_run_with_files(treadle):
    compiled = treadle("compile model.onnx -o 'my model.trd'")
    assert re.search(r"input +x +f32 +\[rows,30\]", compiled.out)
    assert compiled.err == "", "no progress bar in a pipe"

    x = np.random.default_rng(0).random((3, 30), np.float32)
    np.savez("in.npz", x=x)
    ran = treadle("run 'my model.trd' -i in.npz -o out.npz --print-top 2 --threads 2")
    np.testing.assert_allclose(np.load("out.npz")["output_0"], x @ WEIGHTS + BIAS, rtol=1e-5)
    assert re.search(r"Index +Value\n +39 .*\n +38 .*\n$", ran.out)


def test_compile_to_a_library_of_scalar_debug_code(treadle):
    flags = "--no-vectorize --debug --dump-code ll --input-shapes x:[1,30]"
    out = treadle(f"compile model.onnx -o libnet.a {flags}").out
    assert "Wrote libnet.h and libnet_example.c" in out
    assert not re.search(r"<\d+ x ", Path("libnet.a.ll").read_text())
    needs.tool("cc", "gcc")
    subprocess.run(shlex.split(re.search(r"  (cc .*)", out)[1]), check=True)
    done = subprocess.run("./libnet_example", check=True, capture_output=True, text=True)
    assert done.stdout == "y: 1 40\n"
    assert done.stderr.startswith("treadle: kernel matmul_0")


def test_flags_that_do_not_fit_a_gpu(treadle):
    assert "are for CPUs" in treadle("compile model.onnx --target sm_80 --debug", status=1).err


def test_flags_that_do_not_fit_an_artifact(treadle):
    assert "is an artifact" in treadle("compile model.onnx --cross-compiler cc", status=1).err
    assert "--no-vectorize cannot change it" in treadle("run m.trd --no-vectorize", status=1).err


@pytest.mark.parametrize("name", ["libnet.so.1", "net.o", "net.dll"])
def test_an_artifact_is_not_saved_under_the_name_of_another_binary(treadle, name):
    assert ".so or .a" in treadle(f"compile model.onnx -o {name}", status=1).err


def test_run_says_which_shapes_it_chose(treadle):
    out = treadle("run model.onnx --print-time --repeat 4 --threads 1").out
    assert "x:[1,30]" in out and "Assuming rows=1" in out
    assert re.search(r"4 runs on 1 thread:\nmean \(ms\) +median \(ms\) .*\n +\d+\.\d+", out)


@pytest.mark.parametrize("model", ["model.onnx", "module.trd", "renamed"])
def test_input_shapes_and_fill_mode(treadle, model):
    treadle("compile model.onnx")
    os.link("module.trd", "renamed")
    out = treadle(f"run {model} --input-shapes 'x:[5, 30]' --fill-mode zeros -o out.npz").out
    assert "y:[5,40]" in out and "Assuming" not in out
    np.testing.assert_array_equal(np.load("out.npz")["output_0"], np.tile(BIAS, (5, 1)))


def test_dump_code_for_another_machine(treadle):
    treadle("compile model.onnx --target aarch64 --dump-code graph,ir,ll,asm -o m.trd")
    assert Path("m.trd.graph").read_text() and Path("m.trd.ir").read_text()
    assert "aarch64" in Path("m.trd.ll").read_text()
    assert "fmla" in Path("m.trd.asm").read_text()


def test_profile_names_nodes_as_text(treadle):
    model = linear()
    model.graph.node[1].name = "[bold]dense\x1b[2J\n"
    onnx.save(model, "model.onnx")
    out = treadle("run model.onnx --input-shapes x:[64,30] --profile").out
    assert re.search(r"Measured peak on \d+ threads?: [1-9][\d.]* GFLOP/s", out)
    assert re.search(r"\d% +[\d.]+ +\d+% +.*" + re.escape(r"[bold]dense\x1b[2J\n"), out)
    assert "\x1b" not in out


@pytest.mark.parametrize("math", ["strict", "default", "fast"])
def test_check_passes(treadle, math):
    assert "matches the evaluator" in treadle(f"check model.onnx --math {math}").out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile absent.onnx", "no such file"),
        ("compile empty", "it is empty"),
        ("compile zoo:lenet", "resnet18"),
        ("compile model.onnx --target z80", "z80"),
        ("compile model.onnx --input-shapes z:[1]", "'z'"),
        ("compile model.onnx --input-shapes x:[1,31]", "31"),
        ("compile model.onnx --input-shapes x=1,30", "Write them as in"),
        ("compile model.onnx --dump-code relay", "graph, ir, ll, asm"),
        ("compile model.onnx -o absent/m.trd", "cannot write absent/m.trd"),
        ("compile model.onnx -o model.onnx", "would overwrite the model"),
        ("run absent.trd", "absent.trd"),
        ("run absent.trd --target aarch64", "is compiled already"),
        ("run model.onnx --device abacus", "abacus"),
        ("run model.onnx -i absent.npz", "cannot read absent.npz"),
        ("run model.onnx -i name.npz -o out.npz", "no input named 'data'"),
        ("run model.onnx -i shape.npz -o out.npz", "'x'"),
    ],
)
def test_a_mistake_gets_its_message_alone_and_leaves_no_file(treadle, line, message):
    Path("empty").touch()
    np.savez("name.npz", data=np.ones((1, 30), np.float32))
    np.savez("shape.npz", x=np.ones((1, 31), np.float32))
    before = set(os.listdir())
    result = treadle(line, status=1)
    assert message in result.err and "Traceback" not in result.err
    assert set(os.listdir()) == before


def test_inputs_of_other_types_from_files_in_any_script(treadle):
    x = np.random.default_rng(0).random((3, 30))
    os.rename("model.onnx", "我的 模型.onnx")
    np.save("мой x.npy", np.asfortranarray(x.astype(">f8")))
    out = treadle("run '我的 模型.onnx' -i 'x=мой x.npy' -o 'é é.npz'").out
    assert "Converted input 'x' from float64 to float32." in out
    np.testing.assert_allclose(np.load("é é.npz")["output_0"], x @ WEIGHTS + BIAS, rtol=1e-5)


def test_inputs_that_change_the_graph(treadle):
    graph = """(float[2, 3] x, int64[1] axes, float bias) => (y) <float bias = {0}>
        { total = ReduceSum<keepdims = 0>(x, axes) y = Add(total, bias) }"""
    onnx.save(parse(graph), "sum.onnx")
    np.savez("in.npz", axes=np.array([1], np.int32), bias=np.float32(10))
    treadle("run sum.onnx -i in.npz --fill-mode ones -o out.npz")
    assert np.load("out.npz")["output_0"].tolist() == [13, 13]
    assert "matches" in treadle("check sum.onnx -i in.npz").out
    assert "-i axes=" in treadle("run sum.onnx", status=1).err


def test_cache(treadle, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    treadle("run model.onnx")
    assert "1 model," in treadle("cache info").out
    assert "Removed 1 model " in treadle("cache clear").out
    assert "0 models," in treadle("cache").out


def test_targets_and_version(treadle):
    assert re.search(r"^cpu .*^aarch64 ", treadle("targets").out, re.MULTILINE | re.DOTALL)
    assert re.fullmatch(r"treadle \d\S*\n", treadle("--version").out)


def test_a_terminal_shows_progress(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TREADLE_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "treadle", "compile", "model.onnx"]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert re.search(rb"\d:\d\d:\d\d.*Compiled model.onnx", shown, re.DOTALL)


def test_the_first_command_of_the_readme(treadle):
    needs.download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    out = treadle("run hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx --print-time").out
    assert "input_ids:[1,128]" in out and "last_hidden_state:[1,128,384]" in out
    assert "median (ms)" in out


def test_the_output_may_not_replace_external_weights(treadle):
    onnx.save(
        linear(), "split.onnx", save_as_external_data=True, location="w.data", size_threshold=0
    )
    before = Path("w.data").read_bytes()
    assert "would overwrite" in treadle("compile split.onnx -o w.data", status=1).err
    assert Path("w.data").read_bytes() == before


def test_a_gpu_model_from_compile_to_check(treadle):
    treadle("compile model.onnx --target gfx906:xnack- -o a.trd --dump-code ll,asm")
    assert "amdgpu_kernel" in Path("a.trd.ll").read_text()
    assert "s_endpgm" in Path("a.trd.asm").read_text()
    treadle("compile model.onnx --target 'rocm -mcpu=gfx906:xnack-' -o b.trd --dump-code ir")
    assert Path("a.trd").read_bytes() == Path("b.trd").read_bytes()

    ran = treadle("run a.trd --device sim --fill-mode ones -o out.npz --profile")
    assert "in the simulator, not on a GPU" in ran.out
    np.testing.assert_allclose(np.load("out.npz")["output_0"][0], WEIGHTS.sum(0) + BIAS, rtol=1e-5)
    assert "FLOP/byte" in treadle("run a.trd --device sim:check --profile").out
    assert "matches" in treadle("check model.onnx --target gfx906:xnack- --device sim:check").out
    assert "cannot run code for the target" in treadle("run a.trd --device cuda", status=1).err
    assert re.search(r"Registers +Spills.*\n\w+ +1 +\d+ +\d+ +0 .*%", treadle("inspect a.trd").out)
    assert json.loads(treadle("inspect a.trd --launches").out)["steps"][0]["kind"] == "launch"


def test_the_vector_engine_is_profiled_and_timed_in_the_simulator(treadle):
    out = treadle("run model.onnx --target ve --device sim --profile --print-time --repeat 2").out
    assert re.search(r"Mean vector length\n(.*\n)+total +[\d.]+ +[\d.]+%", out)
    assert "Time of 2 runs in the simulator, not on a Vector Engine" in out


def test_inspect_a_cpu_model(treadle):
    assert re.search(r"input +x +float32 +\[rows,30\]", treadle("inspect model.onnx").out)
    [kernel] = json.loads(treadle("inspect model.onnx --json").out)["kernels"]
    assert kernel["launches"] == 1
    assert "only a GPU's launches" in treadle("inspect model.onnx --launches", status=1).err


def test_every_command_takes_strings(treadle, workshop):
    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
        m (string[n] s) => (float[n] y) { t = Identity(s)
        c = ai.onnx.ml.LabelEncoder<keys_strings=["a", "b"], values_floats=[1.0, 2.0]>(t)
        y = Softmax(c) }""")
    onnx.save(proto, "words.onnx")
    np.savez("words.npz", s=["a", "other", "b"])
    assert re.search(r"input +s +string", treadle("inspect words.onnx -i words.npz").out)
    assert "Wrote" in treadle("tune words.onnx -i words.npz --trials 0").out
    assert "no mismatch" in treadle("reduce words.onnx -i words.npz", status=1).err
    treadle("reduce words.onnx -i words.npz --test 'grep -q LabelEncoder'")
    assert np.load("reduced.onnx.npz")["t"].tolist() == ["a", "other", "b"]
    treadle("check reduced.onnx -i reduced.onnx.npz")
