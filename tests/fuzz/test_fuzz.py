import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import deep
from tests.fuzz.compare import compare


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_matches_another_engine(seed):
    compare(seed)


# The last two have reshapes that cancel for plain indices, but not for a gathered one.
@pytest.mark.parametrize("seed", [*range(6), 221, 224])
def test_a_deep_random_graph_matches_numpy(seed):
    deep.compare(seed)


def test_mutated_files_never_crash_the_process():
    command = [sys.executable, "-m", "tests.fuzz.mutations", "0", "8"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
