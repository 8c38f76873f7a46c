"""The files of an export, and how they are linked."""

import re
import shlex
import subprocess
from dataclasses import replace

import pytest

import treadle
from tests.support import c_programs, needs
from tests.support.graphs import artifact_of, assert_close, model_of, normal
from treadle.export import linking
from treadle.graph import ops
from treadle.module import Module
from treadle.targets import processors

#: All that a library asks of the system. docs/deployment.md has the same list.
LIBC = """calloc clock_gettime fclose fopen fread free getline getpid madvise malloc
    memmove mmap munmap pthread_create pthread_join pthread_self pthread_sigmask sched_getaffinity
    sched_yield sigfillset strlen strncat strncmp strrchr strsep strstr strtol syscall"""

TWO_MODELS = """
#include "libtwice.h"
#include "libthrice.h"
int main(void) {
    float x[] = {7};
    int64_t shape[] = {1};
    treadle_tensor input = {x, TREADLE_F32, 1, shape}, middle, output;
    twice_model *first = twice_create(2);
    thrice_model *second = thrice_create(2);
    if (twice_run(first, &input, &middle) || thrice_run(second, &middle, &output))
        return 1;
    twice_destroy(first);
    return (int)*(const float *)output.data;
}
"""


def scaling(factor, target="cpu"):
    return Module(artifact_of(model_of(lambda x: ops.mul(x, factor), ("n",)), target))


def shell(command):
    return subprocess.run(shlex.split(command), check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("suffix", [".a", ".so"])
def test_two_models_in_one_program(suffix, tmp_path):
    factors = {"libtwice": 2.0, "libthrice": 3.0}
    exports = [scaling(n).export_library(tmp_path / (name + suffix)) for name, n in factors.items()]
    (tmp_path / "main.c").write_text(TWO_MODELS)
    libraries = [each.library for each in exports]
    command = c_programs.build(scaling(1.0).target, tmp_path / "main.c", *libraries)
    assert subprocess.run(command).returncode == 42


def test_names_stay_text_and_the_example_runs(tmp_path):
    name = '*/ #error "??/\n/* %n \\ é\0'
    model = model_of(lambda x, y: ops.mul(x, y), (name, 3), ())
    model = replace(model, input_names=(name, "scale"), output_names=("*/ü%s",))
    module = Module(artifact_of(model))
    (tmp_path / "a b").mkdir()
    export = module.export_library(tmp_path / "a b" / "lib3d-net.v2.so")
    c_programs.build(module.target, export.example, export.library)
    shell(export.example_command)
    assert shell(shlex.quote(str(export.example.with_suffix("")))) == "*/ü%s: 1 3\n"

    symbols = shell(f"{needs.tool('nm', 'binutils')} -D {shlex.quote(str(export.library))}")
    assert re.findall(r" U (\w+)", symbols) == LIBC.split()
    declared = re.findall(r"(model_3d_net_v2_\w+)\(", export.header.read_text())
    assert re.findall(r" [^U ] (\w+)", symbols) == sorted(declared)


def check_doubles(module, library):
    x = normal(5)
    assert_close(c_programs.run(module.target, library, [x])[0][0], 2 * x)


def test_a_cross_compiler_links(tmp_path):
    module = scaling(2.0, "riscv64")
    compiler = f"{c_programs.tools(module.target)[0]} -Wl,--no-undefined"
    check_doubles(module, module.export_library(tmp_path / "libmodel.so", compiler).library)


def test_without_a_linker_the_archive_comes_with_its_command(tmp_path, monkeypatch):
    module, family = scaling(2.0, "riscv64"), processors.RISCV64
    c_programs.tools(module.target)
    with monkeypatch.context() as patch:
        toolchain = replace(family.toolchain, lld_can_link=False)
        patch.setattr(linking, "architecture_of", lambda _: replace(family, toolchain=toolchain))
        patch.setenv("PATH", "")
        with pytest.warns(UserWarning, match="Link it with: riscv64-linux-gnu-gcc -shared"):
            export = module.export_library(tmp_path / "libmodel.so")
    assert export.library.name == "libmodel.a"
    shell(export.link_command)
    check_doubles(module, tmp_path / "libmodel.so")


@pytest.mark.parametrize(
    ("name", "compiler", "error", "message"),
    [
        ("model.dll", None, treadle.InputError, "must end in .so or .a"),
        ('lib"x.so', None, treadle.InputError, "only ASCII letters"),
        ("nowhere/libmodel.so", None, treadle.ArtifactError, "No such file"),
        ("libtaken.a", None, treadle.ArtifactError, "libtaken.h: it is a folder"),
        ("libmodel.so", "no-such-cc", treadle.TargetError, "not a program on the PATH"),
        ("libmodel.so", "false", treadle.TargetError, "could not link"),
    ],
)
def test_a_failure_writes_nothing(name, compiler, error, message, tmp_path):
    (tmp_path / "libtaken.h").mkdir()
    (tmp_path / "libmodel.so").write_text("old")
    with pytest.raises(error, match=message):
        scaling(2.0).export_library(tmp_path / name, compiler)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["libmodel.so", "libtaken.h"]
    assert (tmp_path / "libmodel.so").read_text() == "old"
