"""The shape of the package: no cycles among its modules, and no layer that imports a higher one."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp

ROOT = Path(__file__).parents[1]


def test_no_modules_import_each_other():
    """Imports inside functions count, and so do those for type checking."""
    graph = grimp.build_graph("treadle", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # A cycle raises an error that lists its modules.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("treadle.errors") < order.index("treadle.module")


def test_the_contracts_between_layers_hold():
    """They are in pyproject.toml. The linter sets up logging, so it gets a process of its own."""
    command = "from importlinter.cli import lint_imports_command as main; main(['--no-cache'])"
    done = subprocess.run([sys.executable, "-c", command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and ", 0 broken" in done.stdout, done.stdout + done.stderr
