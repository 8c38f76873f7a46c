"""Tree ensembles, as their libraries export them, beside ONNX Runtime.

    python -m benchmarks.trees [--models NAME...] [--threads N...] [--rounds N]

Both engines are called through `InferenceSession.run`, for all of a model's outputs. No call has
the rows of the one before it, since a processor would learn the branches that those take.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.processes import TURN_SECONDS, Contestant, in_fresh_process, take_turns
from benchmarks.report import Table

FOLDER = Path(__file__).parents[1] / "build" / "models" / "trees"
ROWS = 1, 100, 10_000
_FEATURES, _CATEGORIES = 28, 30
#: Each one's library, estimator, settings and classes. What is not set is the library's default.
MODELS = {
    "Random forest, 100 trees": ("sklearn", "RandomForestClassifier", {}, 2),
    "Random forest, 100 trees, 10 classes": ("sklearn", "RandomForestClassifier", {}, 10),
    "Gradient boosting, 100 trees": ("sklearn", "GradientBoostingRegressor", {}, None),
    "XGBoost, 100 trees": ("xgboost", "XGBClassifier", {}, 2),
    "XGBoost, 1,000 trees, 10 classes": ("xgboost", "XGBClassifier", {}, 10),
    "LightGBM, 100 trees": ("lightgbm", "LGBMClassifier", {}, 2),
    "LightGBM, 1,000 trees": ("lightgbm", "LGBMRegressor", {"n_estimators": 1000}, None),
    "LightGBM, 100 trees, categories": ("lightgbm", "LGBMRegressor", {}, None),
}


def features(name, rows, seed):
    """For XGBoost and LightGBM, some are missing. The last is a category."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, _FEATURES), np.float32)
    x[:, -1] = random.integers(_CATEGORIES, size=rows)
    if MODELS[name][0] != "sklearn":
        x[random.random(x.shape) < 0.02] = np.nan
    return x


def path_of(name):
    path = FOLDER / f"{'_'.join(name.replace(',', '').lower().split())}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        contents = in_fresh_process(_trained, name)
        path.with_suffix(".part").write_bytes(contents)
        path.with_suffix(".part").replace(path)
    return path


def _trained(name):
    library, estimator, settings, classes = MODELS[name]
    x, random = features(name, 10_000, seed=0), np.random.default_rng(1)
    known = np.nan_to_num(x)
    y = np.tanh(known[:, :12] @ random.normal(size=(12, 6)) / 2).sum(1) + known[:, 0] * known[:, 1]
    y += random.normal(size=_CATEGORIES)[known[:, -1].astype(int)] + random.normal(size=len(x)) / 2
    if classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
    if library == "sklearn":
        import skl2onnx
        from sklearn import ensemble

        model = getattr(ensemble, estimator)(random_state=0, **settings).fit(x, y)
        return skl2onnx.to_onnx(model, x[:1]).SerializeToString()
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    quiet = {"verbose": -1} if library == "lightgbm" else {}
    extra = {"categorical_feature": [_FEATURES - 1]} if "categories" in name else {}
    model = getattr(__import__(library), estimator)(**settings, **quiet).fit(x, y, **extra)
    types = [("X", FloatTensorType([None, _FEATURES]))]
    return getattr(onnxmltools, f"convert_{library}")(
        model, initial_types=types
    ).SerializeToString()


def _session(engine, name, threads):
    if engine == engines.ONNX_RUNTIME:
        return engines.onnxruntime_session(str(path_of(name)), threads)
    import treadle

    return treadle.InferenceSession(path_of(name), treadle.SessionOptions(threads))


class Predictions:
    def __init__(self, engine, name, threads):
        start = time.perf_counter()
        self._session = _session(engine, name, threads)
        self._seconds, self._x = time.perf_counter() - start, features(name, 2 * max(ROWS), seed=2)

    def seconds_to_open(self):
        return self._seconds

    def scores(self):
        scores = self._session.run(None, {"X": self._x[:2000]})[-1]
        return np.array([[*row.values()] for row in scores]) if type(scores) is list else scores

    def use(self, rows):
        self._feeds = itertools.cycle([{"X": x} for x in np.split(self._x, len(self._x) // rows)])

    def warm_up(self):
        self._session.run(None, next(self._feeds))

    def turn(self):
        """The median seconds of a call."""
        run, seconds, end = self._session.run, [], time.perf_counter() + TURN_SECONDS
        self.warm_up()
        while len(seconds) < 2 or time.perf_counter() < end:
            feed, start = next(self._feeds), time.perf_counter()
            run(None, feed)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds)


def _race(table, name, threads, rounds):
    with ExitStack() as stack:
        rivals, opening = {}, []
        for engine in engines.TREADLE, engines.ONNX_RUNTIME:
            rivals[engine] = stack.enter_context(Contestant(Predictions, engine, name, threads))
            opening.append(f"{rivals[engine].call('seconds_to_open'):.2f}")
        np.testing.assert_allclose(*(x.call("scores") for x in rivals.values()), 1e-4, 1e-4)
        cells = []
        for rows in ROWS:
            for each in rivals.values():
                each.call("use", rows)
            ours, theirs = take_turns(rivals, rounds).values()
            ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
            cells.append(f"{statistics.median(ours) * 1e6:,.1f} µs, {ratio:.1f}×")  # noqa: RUF001
            table.expect(ratio >= 2, "trees run twice as fast as in ONNX Runtime")
    table.add(name, threads, *cells, " / ".join(opening))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=[""], help="parts of their names")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    table = Table(
        "Trees",
        "Treadle's time for a call, and ONNX Runtime's over it. Then the seconds that each takes "
        "to import and make a session, from an empty cache.",
        ("Model", "Threads", *(f"{rows:,} row{'s' * (rows > 1)}" for rows in ROWS), "Opening"),
    )
    for name in (x for x in MODELS if any(part in x for part in options.models)):
        path_of(name)
        for threads in options.threads:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["TREADLE_CACHE_DIR"] = cache
                _race(table, name, threads, options.rounds)
    print(table)
    print(*dict.fromkeys(f"Missed: {each}" for each in table.missed), sep="\n")
    return int(bool(table.missed))


if __name__ == "__main__":
    sys.exit(main())
