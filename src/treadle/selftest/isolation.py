"""Runs trials in a child process, so that a crash or a hang is one row of the report.

After a kernel's fault a GPU's driver refuses its whole process, so any error gets a new child.
"""

from __future__ import annotations

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import TypeAlias

from treadle.codegen.workers import Workers
from treadle.selftest.trials import Bench, Outcome

Trial: TypeAlias = Callable[[Bench], Outcome]

PATIENCE_SECONDS = 300


def outcomes(trials: Sequence[Trial], target: str, device: str | None) -> Iterator[Outcome]:
    """One for each trial, in order. The trials must pickle."""
    done = 0
    while done < len(trials):
        for outcome in _until_an_error(trials[done:], target, device):
            done += 1
            yield outcome


def _until_an_error(trials: Sequence[Trial], target: str, device: str | None) -> Iterator[Outcome]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(theirs, trials, target, device))
    with closing(theirs):
        child.start()
    try:
        for _ in trials:
            if not ours.poll(PATIENCE_SECONDS):
                yield Outcome(fault=f"It did not end in {PATIENCE_SECONDS} seconds.")
                return
            outcome: Outcome = ours.recv()
            yield outcome
            if not outcome.figures:
                break
        child.join(PATIENCE_SECONDS)
    except EOFError:
        child.join()
        status = child.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        yield Outcome(fault=f"Its process ended: {cause}.")
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(parent: Connection, trials: Sequence[Trial], target: str, device: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    with Workers() as workers:
        for trial in trials:
            try:
                parent.send(trial(Bench(target, device, workers)))
            except Exception as error:
                parent.send(Outcome(fault=f"{type(error).__name__}: {error}"))
                return
