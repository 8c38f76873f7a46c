"""Runs every fenced block of the manual as it is shown, and follows its links.

A page is followed from its top, in a folder of its own, and its Python blocks share their names,
of which there are none at first. The folder starts with `examples/` and the files that stand for
the reader's own: a small image classifier as `model.onnx` and `model.trd`, and `inputs.npz`.

| The fence | What is done |
|---|---|
| `python` | It is run |
| `sh`, or none before `treadle`, `python`, `pip` or `make` | Each line is run, and must succeed |
| `text`, or none | Nothing: it is output or a diagram |

`make` only gets `--dry-run`, since its targets are this suite and the benchmarks. So does a
`pip install` outside a clone. A line that ends in `&` runs until the page ends, and `$PORT` is a
free port on the loopback address.

HTML comments on the lines just before a fence say what else it needs. They do not show on the page.

| Comment | Meaning |
|---|---|
| `<!-- needs: hardware -->` | It is not run |
| `<!-- needs: gdb -->`, `<!-- needs: hf://ORG/REPO/FILE -->` | A program or a download |
| `<!-- needs: clone -->` | One shell runs it in a copy of the project. Dependencies are shared |
| `<!-- instead: 8786 => $PORT -->` | Replaces what must differ on a shared machine |
| `<!-- omit: ncc -->` | Leaves out the lines that start so, if only they need hardware |
| `<!-- fails: MESSAGE -->` | It must fail, with this in its error |
| `<!-- as: file k.mlir -->` | It is saved under that name, for the blocks that follow |
| `<!-- as: loop IR -->`, `<!-- as: text -->` | It is parsed and verified, or only shown |
"""

import re
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import treadle
from tests.support.pages import ROOT, Reader, blocks_of

MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if "```" in page.read_text()]
CLASSIFIER = """
    <ir_version: 8, opset_import: ["": 17]>
    classifier (float[N, 3, 224, 224] data) => (float[N, 10] scores) {
        patches = Conv<strides = [32, 32]>(data, filters)
        scores = ReduceMean<axes = [2, 3], keepdims = 0>(patches)
    }
"""


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, model = np.random.default_rng(0), onnx.parser.parse_model(CLASSIFIER)
    filters, x = (random.random(shape, np.float32) for shape in ((10, 3, 2, 2), (1, 3, 224, 224)))
    model.graph.initializer.append(numpy_helper.from_array(filters, "filters"))
    onnx.save(model, "model.onnx")
    treadle.compile("model.onnx").save("model.trd")
    np.savez("inputs.npz", data=x)
    shutil.copytree(ROOT / "examples", "examples")
    with closing(Reader()) as reader:
        yield reader


def links_of(page):
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", page.read_text())
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in MANUAL
        for path, anchor in links_of(page)
    ]
    for folder in ("src", "examples", "benchmarks", "scripts", "tests"):
        for file in (ROOT / folder).rglob("*.py"):
            named = re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text())
            links += [(file, ROOT / path, anchor) for path, anchor in named]
    broken = [
        f"{origin.name}: {path.name}#{anchor}"
        for origin, path, anchor in links
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]
    assert links and not broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_of_a_page_runs(page, reader):
    for block in blocks_of(page):
        reader.follow(block)
    if page.name == "README.md":
        (package,) = Path(".venv").glob("lib/*/site-packages/treadle")
        assert (package / "py.typed").exists()


def test_what_the_comments_do(reader):
    Path("page.md").write_text(
        "<!-- as: file k.txt -->\n```yaml\nkey: value\n```\n"
        "<!-- needs: hardware -->\n```sh\nrm k.txt\n```\n"
        "<!-- needs: grep -->\n<!-- instead: no => value -->\n```sh\ngrep no k.txt\n```\n"
        "<!-- omit: rm -->\n```sh\nsleep 600 &\nrm k.txt\npip install numpy\necho $PORT\n```\n"
        "<!-- fails: by zero -->\n```python\n1 / 0\n```\n"
    )
    for block in blocks_of(Path("page.md")):
        reader.follow(block)
    assert Path("k.txt").read_text() == "key: value\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```\ntreadle run absent.onnx\n```", "no such file"),
        ("```sh\ntreadle run model.trd --absent\n```", "status 2"),
        ("```sh\nmake absent\n```", "No rule"),
        ("- A list\n  ```python\n  treadle.compile\n  ```", "not defined"),
        ("<!-- setup: zero = 0 -->\n```python\nzero\n```", "hides code"),
        ("<!-- fails: never -->\n```python\npass\n```", "should have failed"),
        ("<!-- need: hardware -->\n```python\npass\n```", "has a note"),
        ("```yaml\nkey: value\n```", "Say what it is"),
    ],
)
def test_a_wrong_block_is_caught(text, message, reader):
    Path("page.md").write_text(text)
    with pytest.raises(Exception, match=message):
        for block in blocks_of(Path("page.md")):
            reader.follow(block)
