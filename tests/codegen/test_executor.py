"""Pure jobs in local workers. tests/gemm runs them on a cluster too."""

import itertools
import socket

import pytest

from treadle import InputError
from treadle.codegen import cluster
from treadle.codegen.executor import open_executor
from treadle.codegen.protocol import Failure


def test_results_errors_and_deaths(tmp_path):
    def dies(times):
        """Counts its tries in a file."""
        path = str(tmp_path / str(times))
        tries = f"open({path!r}, 'a').write('x') and len(open({path!r}).read())"
        return f"'lived' if ({tries}) > {times} else __import__('os')._exit(7)"

    jobs = ["6 * 7", "'text'", "1 / 0", dies(1), dies(2)]
    with open_executor(2) as executor:
        results = dict(executor.run(eval, jobs))
    number, text, error, retried, dead = (results[job] for job in jobs)
    assert (number, text, retried) == (42, "text", "lived")
    assert isinstance(error, Failure) and "ZeroDivisionError" in error.cause
    assert isinstance(dead, Failure) and "died (exit status 7)" in dead.cause
    assert (tmp_path / "2").read_text() == "xx"


def test_jobs_are_taken_as_they_are_needed():
    endless = itertools.count()
    with open_executor(1) as executor:
        assert all(result == job for job, result in itertools.islice(executor.run(abs, endless), 5))
    assert next(endless) <= 7


def test_a_scheduler_that_is_not_there(monkeypatch):
    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(InputError, match="Dask"), open_executor(scheduler=address):
            pass
