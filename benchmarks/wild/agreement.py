"""Whether each file, in each form, gives ONNX Runtime's results.

Every output is compared at both sizes. It matches if its largest error is within the tolerance
that `treadle check` has for the precision. In f16 and int8, two right engines round at different
places, and a network magnifies that. So there an output also matches if it loses no more than one
bit beside ONNX Runtime: its distance from the f32 result is at most twice that engine's own.
"""

import json
import math
import multiprocessing
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import numpy as np

import treadle
from benchmarks.report import Table
from benchmarks.wild import files
from benchmarks.wild.catalog import ARCHITECTURES
from treadle.debug.check import TOLERANCES, relative_error
from treadle.ir.dtypes import DType

MATCHES, DIFFERS, FAILS, UNUSABLE = "matches", "differs", "fails", "unusable"

_TARGET = 0.95
_ONE_BIT = 2
_SLOW_IMPORTS = [__name__, "onnx", "treadle.driver.compiler", "treadle.frontends.onnx.importer"]


def agreement(options):
    table = Table(
        "Agreement with ONNX Runtime",
        "The largest error, as a share of the largest output. In brackets is the distance "
        "from the f32 result, over that engine's. A form is unusable, and not counted, if its tool "
        "cannot make the form or it cannot run that.",
        ("Architecture", "Kind", *files.FORMS),
    )
    record = files.FOLDER / f"{options.record}.json"
    verdicts = json.loads(record.read_text()) if record.exists() else {}
    counts = Counter()
    for name in options.only:
        cells = dict.fromkeys(files.FORMS, "")
        for form in (each for each in files.forms(name) if each in options.forms):
            key = f"{name} {form}"
            if key not in verdicts or verdicts[key][0] in options.again:
                verdicts[key] = _verdict(name, form)
                record.write_text(json.dumps(verdicts, indent=1))
            verdict, detail = verdicts[key]
            cells[form] = detail if verdict == MATCHES else f"**{verdict}**"
            counts[verdict] += not ARCHITECTURES[name].is_known
            table.expect(verdict not in (DIFFERS, FAILS), f"{key} {verdict}: {detail}")
        table.add(name, ARCHITECTURES[name].kind, *cells.values())
    usable = counts.total() - counts[UNUSABLE]
    summary = f"{counts[MATCHES]} of {usable} files of untried architectures match"
    table.caption += f" {summary}."
    table.expect(counts[MATCHES] >= _TARGET * usable, f"{summary}, below {_TARGET:.0%}")
    return table


def _verdict(name, form):
    """ONNX Runtime has a process of its own, because some converted files crash it."""
    _in_own_process(files.reference, name, files.PLAIN)
    try:
        _in_own_process(files.reference, name, form)
    except Exception as error:
        return UNUSABLE, _described(error)
    try:
        return _in_own_process(_judge, name, form)
    except BrokenProcessPool:
        return FAILS, "its process died"


def _in_own_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments).result()


def _judge(name, form):
    theirs = files.reference(name, form)
    try:
        ours = files.results(name, treadle.InferenceSession(str(files.path(name, form))))
    except Exception as error:
        return FAILS, _described(error)
    is_lossy = form in (files.F16, files.QUANTIZED)
    exact = files.reference(name, files.PLAIN) if is_lossy else theirs
    tolerance = TOLERANCES[DType.f16 if form == files.F16 else DType.f32]
    errors, losses = [], []
    for our, their, right in zip(ours, theirs, exact, strict=True):
        errors.append(relative_error(our, their))
        if errors[-1] > tolerance:
            losses.append(_loss(our, their, right) if is_lossy else math.inf)
    detail = f"{max(errors):.0e}" + (f" ({max(losses):.2f})" if losses and is_lossy else "")
    return MATCHES if max(losses, default=0) <= _ONE_BIT else DIFFERS, detail


def _loss(ours, theirs, exact):
    if not ours.shape == theirs.shape == exact.shape or ours.dtype != theirs.dtype:
        return math.inf
    our, their = (float(np.linalg.norm(x.astype(np.float64) - exact)) for x in (ours, theirs))
    return our / their if math.isfinite(our) and 0 < their < math.inf else math.inf


def _described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
