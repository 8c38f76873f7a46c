"""Finds the fenced blocks of a Markdown page, and runs them. `tests/test_docs.py` has the rules."""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import sysconfig
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support import needs
from treadle import cli
from treadle.ir.parser import parse
from treadle.ir.verifier import verify

ROOT = Path(__file__).parents[2]

_COMMENT = r" *<!--(?P<note>(?:(?!-->).)*)-->\n"
_BLOCK = re.compile(
    rf"^(?P<notes>(?:{_COMMENT})*) *```(?P<language>\w*)\n(?P<text>.*?)^ *```$", re.M | re.S
)
_COMMAND = re.compile(r"(treadle|python3?|make|pip) ")
_NOTES = {"as", "fails", "instead", "needs", "omit"}


@dataclass
class Block:
    page: Path
    line: int
    language: str
    text: str
    notes: list[tuple[str, str]]

    def noted(self, key):
        return [value for each, value in self.notes if each == key]

    def __str__(self):
        return f"{self.page}:{self.line}"


def blocks_of(page):
    text = page.read_text()
    assert not re.search(r"<!--\s*setup", text), f"{page} hides code in a `setup:` note. Show it."
    for found in _BLOCK.finditer(text):
        comments = (each.partition(":") for each in re.findall(_COMMENT, found["notes"], re.S))
        notes = [(key.strip(), textwrap.dedent(value).strip()) for key, _, value in comments]
        line, body = text.count("\n", 0, found.start("text")) + 1, textwrap.dedent(found["text"])
        block = Block(page, line, found["language"], body, notes)
        assert {key for key, _ in notes} <= _NOTES, f"{block} has a note that is not in {_NOTES}"
        guessed = "sh" if _COMMAND.match(body) else "text"
        block.language = next(iter(block.noted("as")), block.language or guessed)
        for replacement in block.noted("instead"):
            old, new = (each.strip() for each in replacement.split("=>"))
            assert old in block.text, f"{block} has no {old!r} to replace"
            block.text = block.text.replace(old, new)
        for start in block.noted("omit"):
            block.text, count = re.subn(rf"(?m)^{re.escape(start)}.*$", "", block.text)
            assert count, f"{block} has no line that starts with {start!r}"
        yield block


def write_launchers(folder):
    """`python` and `treadle` as programs, both of this interpreter."""
    folder.mkdir()
    for name, arguments in (("python", ""), ("treadle", "-m treadle")):
        (folder / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"'
        )
        (folder / name).chmod(0o755)
    return {
        "PATH": os.pathsep.join([str(folder), sysconfig.get_path("scripts"), os.environ["PATH"]])
    }


class Reader:
    """Follows one page from its top, in the current folder. Close it afterwards."""

    def __init__(self):
        self._names = {"__name__": "page"}
        self._environment = os.environ | write_launchers(Path(".bin").absolute())
        self._servers = []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = str(free.getsockname()[1])

    def close(self):
        for server in reversed(self._servers):
            server.terminate()
            server.wait()

    def follow(self, block):
        if block.language == "text" or "hardware" in block.noted("needs"):
            return
        for need in block.noted("needs"):
            self._meet(need)
        try:
            self._run(block)
        except Exception as error:
            if not any(message in str(error) for message in block.noted("fails")):
                error.add_note(f"In the block at {block}")
                raise
        else:
            assert not block.noted("fails"), f"{block} should have failed"

    def _meet(self, need):
        if need.startswith("hf://"):
            organization, repository, file = need.removeprefix("hf://").split("/", 2)
            needs.download(f"{organization}/{repository}", file)
        elif need == "clone":
            for name in ("LICENSE", "README.md", "pyproject.toml"):
                shutil.copy(ROOT / name, name)
            shutil.copytree(ROOT / "src", "src", ignore=shutil.ignore_patterns("__pycache__"))
        else:
            needs.tool(need)

    def _run(self, block):
        match block.language:
            case "python":
                # The blank lines give a traceback the page's own line numbers.
                source = "\n" * (block.line - 1) + block.text
                exec(compile(source, str(block.page), "exec"), self._names)
            case "sh" | "bash" if "clone" in block.noted("needs"):
                self._shell(block.text, PYTHONPATH=sysconfig.get_path("purelib"))
            case "sh" | "bash":
                for line in filter(None, block.text.replace("\\\n", " ").splitlines()):
                    self._command(line.replace("$PORT", self._port))
            case "loop IR":
                for function in parse(block.text):
                    verify(function)
            case _:
                file = re.fullmatch(r"file (\S+)", block.language)
                assert file, f"{block} is {block.language}. Say what it is with a note `as:`."
                Path(file[1]).write_text(block.text)

    def _command(self, line):
        simple = re.fullmatch(r"(treadle [^|&;$>*]*)(?:> *(\S+))?", line)
        if line.startswith("make "):
            self._shell(f"make --dry-run -C {shlex.quote(str(ROOT))} {line.removeprefix('make ')}")
        elif line.startswith("pip install "):
            self._shell(f"python -m {line} --dry-run --no-index")
        elif line.endswith(" &"):
            self._servers.append(subprocess.Popen(shlex.split(line)[:-1], env=self._environment))
        elif not simple:
            self._shell(line)
        else:  # in this process, which spares it the imports
            arguments = shlex.split(simple[1], comments=True)
            with open(simple[2] or os.devnull, "w") as out, contextlib.redirect_stdout(out):
                try:
                    cli.app(arguments[1:], prog_name="treadle")
                except SystemExit as stop:
                    assert not stop.code, f"`{line}` ended with the status {stop.code}"

    def _shell(self, script, **variables):
        command = ["bash", "-eo", "pipefail", "-c", script]
        environment = self._environment | variables
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"`{script}` failed:\n{result.stdout}{result.stderr}"
