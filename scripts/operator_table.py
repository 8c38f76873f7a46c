"""Runs the onnx package's backend tests, and writes the tables of docs/operators.md.

Run it from the repository's root: python -m scripts.operator_table
"""

import re
import sys
import textwrap
from collections import Counter
from pathlib import Path

import onnx

from tests.frontends.onnx import engines
from tests.frontends.onnx.node_cases import (
    DATA,
    check,
    check_converted,
    converted_cases,
    model_case,
    node_cases,
    simple_cases,
)
from treadle.frontends.onnx.registry import BY_FUNCTION_BODY, OPERATORS

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def counted():
    return [case for case in node_cases() if not case.is_broken]


def passes(case, engine, check=check):
    try:
        check(case, engine)
    except Exception:  # Each engine has errors of its own, and all of them are failures here.
        return False
    return True


def count_row(name, passed):
    return f"| {name} | {passed:,} of {len(counted()):,} | {passed / len(counted()):.1%} |"


def treadle_row(passed):
    return count_row("Treadle", passed)


def counts():
    import onnxruntime

    passed = {
        case.name for case in counted() if not case.is_random and passes(case, engines.compiled)
    }
    others = [case for case in simple_cases() if case.must_pass]
    others += map(model_case, sorted((DATA / "light").glob("*.onnx")))
    wrong = [case.name for case in counted() if (case.name in passed) != case.must_pass]
    if wrong := wrong + [case.name for case in others if not passes(case, engines.compiled)]:
        sys.exit(f"These do not end as tests/frontends/onnx/node_cases.py says: {wrong}")
    theirs = sum(passes(case, engines.onnx_runtime) for case in counted())
    refusals = Counter(case.refusal for case in counted() if case.refusal)
    converted = [passes(case, engines.compiled, check_converted) for case in converted_cases()]
    return "\n".join(
        [
            f"| Engine | Node tests of onnx {onnx.__version__} that pass | Share |",
            "|---|---|---|",
            treadle_row(len(passed)),
            count_row(f"ONNX Runtime {onnxruntime.__version__}", theirs),
            "",
            "| Treadle refuses | Tests |",
            "|---|---|",
            *(f"| {why} | {count} |" for why, count in refusals.most_common()),
            "",
            f"Of {len(converted)} more tests, with strings, sequences, optionals or very "
            f"narrow tensors, Treadle passes {sum(converted)}.",
        ]
    )


def operator_table():
    supported, domains = {*OPERATORS, *BY_FUNCTION_BODY}, {}
    for full_name in sorted(supported):
        domain, _, name = full_name.rpartition(".")
        domains.setdefault(domain or "ai.onnx", []).append(name)
    standard = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    refused = ", ".join(sorted(standard - supported))
    paragraphs = [
        *(f"`{domain}`: {', '.join(names)}." for domain, names in sorted(domains.items())),
        f"Refused: {refused}, and all of training.",
    ]
    return "\n\n".join(textwrap.fill(each, 120) for each in paragraphs)


def main():
    page = PAGE.read_text()
    for name, text in (("counts", counts()), ("operators", operator_table())):
        section = rf"(<!-- {name}: generated -->\n).*?(<!-- end -->)"
        page = re.sub(section, rf"\g<1>{text}\n\2", page, flags=re.DOTALL)
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
