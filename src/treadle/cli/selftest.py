"""`treadle selftest`."""

from __future__ import annotations

import sys
from typing import Annotated

from typer import Exit, Option

from treadle.cli import options
from treadle.cli.terminal import say


def command(
    target: options.Target = None,
    device: options.Device = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="WORD", help="Run the cases with this in their names. May be repeated."),
    ] = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="Where to write the report.")
    ] = "treadle-selftest.md",
) -> None:
    """Check every kind of kernel on this machine, time some, and write a report for a bug."""
    from treadle.artifact.files import saving
    from treadle.selftest import isolation, report, suite
    from treadle.targets import parse_target

    machine = parse_target(target or "cpu")
    cases, races = suite.choose(machine, device, only or [])
    trials, found = cases | races, {}
    with saving(output) as file:  # so that a bad path is found before the wait
        outcomes = isolation.outcomes(list(trials.values()), machine.name, device)
        for name, outcome in zip(trials, outcomes, strict=True):
            found[name] = outcome
            verdict = "FAILED" if outcome.fault else "ok"
            say(f"{verdict:7}{name:28}{'  '.join(outcome.figures)}", *outcome.fault.splitlines())
            sys.stdout.flush()
        results, speeds = ({name: found[name] for name in part} for part in (cases, races))
        file.write(report.markdown(machine, device, results, speeds).encode())
    say("", f"{report.summary(results, speeds)} The report is {output}.")
    if any(outcome.fault for outcome in found.values()):
        raise Exit(1)
