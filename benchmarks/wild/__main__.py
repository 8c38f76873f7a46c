"""Runs ONNX files of 30 architectures, and their converted forms, beside ONNX Runtime.

Files are fetched or exported once, into build/models/wild. Verdicts are kept there too, so a run
that was stopped goes on where it was. The exit status is 1 if a target is missed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.__main__ import positive
from benchmarks.engines import ONNX_RUNTIME, PEERS
from benchmarks.wild import agreement, files, speed
from benchmarks.wild.catalog import ARCHITECTURES

_VERDICTS = agreement.MATCHES, agreement.DIFFERS, agreement.FAILS, agreement.UNUSABLE


def _commit():
    """The verdicts on one commit say nothing of the next."""
    command = "git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "verdicts"


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wild", description=__doc__)
    commands = parser.add_subparsers(required=True)
    results = commands.add_parser("agreement", help="compare results, in every form")
    results.set_defaults(section=agreement.agreement)
    results.add_argument("--forms", nargs="+", choices=files.FORMS, default=files.FORMS)
    results.add_argument("--record", default=_commit(), help="the name to keep verdicts under")
    results.add_argument(
        "--again", nargs="+", choices=_VERDICTS, default=(), help="kept verdicts to judge anew"
    )
    times = commands.add_parser("speed", help="compare times; run nothing else meanwhile")
    times.set_defaults(section=speed.speed)
    times.add_argument("--threads", nargs="+", type=positive, default=[1, 2])
    times.add_argument("--rounds", type=positive, default=5)
    times.add_argument(
        "--no-openvino", dest="peers", action="store_const", const=(ONNX_RUNTIME,), default=PEERS
    )
    for command in results, times:
        names = list(ARCHITECTURES)
        command.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    return parser.parse_args()


def main():
    options = parse_arguments()
    table = options.section(options)
    print(f"{table}\n{report.machine()}\n")
    for miss in table.missed:
        print(f"- Missed: {miss}")
    return 1 if table.missed else 0


if __name__ == "__main__":
    sys.exit(main())
