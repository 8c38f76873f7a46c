"""Trials for `treadle.selftest.isolation`, whose child process must be able to import them."""

import os
import signal

from treadle.selftest.trials import Outcome


def gives_its_process(_):
    return Outcome((str(os.getpid()),))


def crashes(_):
    os.kill(os.getpid(), signal.SIGKILL)


def raises(_):
    raise ValueError("no such thing")


def hangs(_):
    signal.pause()
