"""What a shell's user expects of any command."""

import os
import pty
import re
import subprocess
import sys
import tempfile
from contextlib import suppress

import onnx
import pytest

from tests.support.linear import linear
from tests.support.pages import write_launchers

TREADLE = [sys.executable, "-m", "treadle"]
COLOUR = re.compile(rb"\x1b\[(\d+;)*(3[0-8]|9[0-7])[;m]")


@pytest.fixture
def on_a_terminal(tmp_path):
    """Compiles a model, and gives what the terminal was sent."""
    onnx.save(linear(), tmp_path / "model.onnx")

    def run(piped=False, **variables):
        ours, theirs = pty.openpty()
        environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"}
        # A model that is in the cache shows no progress.
        environment["TREADLE_CACHE_DIR"] = tempfile.mkdtemp(dir=tmp_path)
        with subprocess.Popen(
            [*TREADLE, "compile", "model.onnx"],
            stdout=subprocess.PIPE if piped else theirs,
            stderr=theirs,
            cwd=tmp_path,
            env=environment | {"TERM": "xterm", **variables},
        ) as process:
            os.close(theirs)
            shown = b""
            # Linux ends a terminal's output with an error.
            with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
                while chunk := terminal.read(4096):
                    shown += chunk
        assert process.returncode == 0
        return shown

    return run


def test_no_color(on_a_terminal):
    assert COLOUR.search(on_a_terminal())
    assert not COLOUR.search(on_a_terminal(NO_COLOR="1"))


def test_no_progress_when_the_output_is_piped(on_a_terminal):
    assert on_a_terminal(piped=True) == b""


def test_bash_completes_commands_and_flags(tmp_path):
    script = """
        eval "$(treadle --show-completion)"
        finish=$(complete -p treadle | grep -o '_treadle[a-z_]*')
        COMP_WORDS=(treadle comp) COMP_CWORD=1; $finish treadle; echo $COMPREPLY
        COMP_WORDS=(treadle run --print-ti) COMP_CWORD=2; $finish treadle; echo $COMPREPLY
    """
    environment = os.environ | write_launchers(tmp_path / "bin")
    result = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["compile", "--print-time"], result.stderr


@pytest.mark.parametrize("command", [[], ["run"], ["gemm", "build"]])
def test_help_imports_no_compiler_and_no_heavy_library(command):
    arguments = [sys.executable, "-X", "importtime", *TREADLE[1:], *command, "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"^import time:.*\| +([\w.]+)$", done.stderr, re.M))
    parts = {name.split(".")[1] for name in imported if name.startswith("treadle.")}
    assert parts == {"cli", "data", "errors", "frozen"}
    assert imported.isdisjoint(["numpy", "llvmlite", "onnx", "torch", "yaml", "rich"])
