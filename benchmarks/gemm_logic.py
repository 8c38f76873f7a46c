"""How much of rocBLAS's library logic Treadle takes. Nothing is compiled.

Give it `library/src/blas3/Tensile/Logic/asm_full` of rocBLAS's source. The exit status is 1 unless
95% of the files are accepted, and 95% of their rows keep their solution.
"""

import argparse
import random
import re
import sys
from collections import Counter
from pathlib import Path

from treadle.errors import ModelError
from treadle.gemm.formats import read_source
from treadle.gemm.plan import CustomPolicy, make_plans
from treadle.targets import parse_target

#: For logic that is for any chip, and for MI300's prototypes, which LLVM has dropped.
CHIPS = {"fallback": "gfx1031", "gfx940": "gfx942", "gfx941": "gfx942"}


def count(path, reasons):
    """Its rows, those that keep their solution, and those whose solution is not adapted either."""
    source = read_source(path)
    chip = source.architectures[0].value
    [plan] = make_plans([source], [parse_target(CHIPS.get(chip, chip))], CustomPolicy())
    [request] = source.requests
    rows = Counter(request.candidates[position].label for _, position, _ in request.winners)
    for candidate, reason in plan.rejected:
        reasons[f"Rows lost: {re.sub(r'needs [0-9]+', 'needs more', reason)}"] += rows[
            candidate.label
        ]
    adapted = sum(rows[candidate.label] for candidate, _ in plan.adapted)
    return Counter(rows=rows.total(), kept=len(plan.winners), same=len(plan.winners) - adapted)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm_logic", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="read only this many files, chosen at random")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.rglob("*.yaml"))):
        parser.error(f"{options.folder} has no .yaml files")
    paths = random.Random(options.seed).sample(paths, min(options.sample or len(paths), len(paths)))
    totals, reasons = Counter(), Counter()
    for path in paths:
        try:
            totals += count(path, reasons) + Counter(accepted=1)
        except ModelError as error:
            reasons[f"Files refused: {str(error).partition(': ')[2]}"] += 1
    accepted, kept, same = (
        totals["accepted"] / len(paths),
        *(totals[each] / max(totals["rows"], 1) for each in ("kept", "same")),
    )
    print(f"Files: {totals['accepted']} of {len(paths)} accepted ({accepted:.1%}).")
    print(f"Rows: {totals['kept']} of {totals['rows']} keep their solution ({kept:.2%}).")
    print(f"{same:.1%} of rows have one that is not adapted.")
    print(*(f"{number:8} {reason}" for reason, number in reasons.most_common()), sep="\n")
    return 0 if min(accepted, kept) >= 0.95 else 1


if __name__ == "__main__":
    sys.exit(main())
