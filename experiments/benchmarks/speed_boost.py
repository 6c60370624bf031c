"""Boosting with a user's loss beside four libraries with their built-in one: 100 rounds at rate 0.1.

    python experiments/benchmarks/speed_boost.py [--tabular FOLDER] [--only NAME ...]

Fits are interleaved and include binning. A peer's answer is equal if its test loss is at most 1% above ours.
Whole scripts and peak memory are measured in fresh processes.
"""

import argparse
import functools
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from synthetic import table

ROUNDS, RATE, LEVEL = 100, 0.1, 0.9
SYNTHETIC = {
    "small": ("binary", 20_000, 20, 6),
    "long": ("binary", 500_000, 32, 6),
    "wide": ("binary", 50_000, 500, 6),
    "multiclass": ("multiclass", 100_000, 32, 6),
    "26 classes": ("multiclass", 20_000, 20, 6),
    "100 classes": ("multiclass", 5_000, 20, 6),
    "quantile": ("quantile", 200_000, 32, 6),
    "poisson": ("poisson", 200_000, 32, 6),
    "deep": ("binary", 200_000, 32, 10),
}
CLASSES = {"26 classes": 26, "100 classes": 100}
REAL = ["adult", "bank_marketing", "california_housing", "diamonds"]


def users_loss(task):
    import jax
    import jax.numpy as jnp

    return {
        "binary": lambda y, F: jnp.logaddexp(0, F) - y * F,
        "multiclass": lambda y, F: jax.nn.logsumexp(F) - F[y],
        "quantile": lambda y, F: jnp.maximum(LEVEL * (y - F), (LEVEL - 1) * (y - F)),
        "poisson": lambda y, F: jnp.exp(F) - y * F,
        "regression": lambda y, F: (y - F) ** 2,
    }[task]


def taylorjax(task, X, y, depth):
    import taylorjax as tj

    outputs = int(y.max()) + 1 if task == "multiclass" else 1
    return tj.boost(
        users_loss(task), X, y, outputs=outputs, rounds=ROUNDS, max_depth=depth, min_leaf=5
    ).predict


def xgboost(task, X, y, depth):
    import xgboost

    options = {
        "binary": {"objective": "binary:logistic"},
        "multiclass": {"objective": "multi:softprob", "num_class": int(y.max()) + 1},
        "quantile": {"objective": "reg:quantileerror", "quantile_alpha": LEVEL},
        "poisson": {"objective": "count:poisson"},
    }.get(task, {})
    rows = xgboost.QuantileDMatrix(X, y, enable_categorical=True)
    booster = xgboost.train(options | {"eta": RATE, "max_depth": depth, "tree_method": "hist"}, rows, ROUNDS)
    return functools.partial(booster.inplace_predict, predict_type="margin")


def lightgbm(task, X, y, depth, quantised=False):
    import lightgbm

    options = {
        "objective": task,
        "alpha": LEVEL,
        "num_class": int(y.max()) + 1 if task == "multiclass" else 1,
    }
    options |= {"eta": RATE, "max_depth": depth, "num_leaves": 2**depth, "min_data_in_leaf": 5, "verbose": -1}
    booster = lightgbm.train(options | {"use_quantized_grad": quantised}, lightgbm.Dataset(X, y), ROUNDS)
    return functools.partial(booster.predict, raw_score=True)


def lightgbm_quantised(*args):
    return lightgbm(*args, quantised=True)


def sklearn(task, X, y, depth):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    options = {"max_iter": ROUNDS, "learning_rate": RATE, "max_depth": depth, "max_leaf_nodes": None}
    options |= {"early_stopping": False, "min_samples_leaf": 5, "l2_regularization": 1.0}
    if task in ("binary", "multiclass"):
        return HistGradientBoostingClassifier(**options).fit(X, y).decision_function
    loss = "squared_error" if task == "regression" else task
    model = HistGradientBoostingRegressor(loss=loss, quantile=LEVEL, **options).fit(X, y)
    return (lambda X: np.log(model.predict(X))) if task == "poisson" else model.predict


def catboost(task, X, y, depth):
    from catboost import CatBoost

    names = list(X.select_dtypes("category")) if hasattr(X, "columns") else []

    def coded(X):
        return X.assign(**{name: X[name].cat.codes for name in names}) if names else X

    loss = {"binary": "Logloss", "multiclass": "MultiClass", "quantile": f"Quantile:alpha={LEVEL}"}
    options = {"loss_function": (loss | {"poisson": "Poisson"}).get(task, "RMSE"), "depth": depth}
    options |= {"iterations": ROUNDS, "learning_rate": RATE, "verbose": 0, "allow_writing_files": False}
    model = CatBoost(options).fit(coded(X), y, cat_features=names)
    return lambda X: model.predict(coded(X), prediction_type="RawFormulaVal")


PEERS = [xgboost, lightgbm, lightgbm_quantised, sklearn, catboost]


def test_loss(task, y, F):
    from scipy import special

    match task:
        case "multiclass":
            return -special.log_softmax(F, axis=1)[np.arange(len(y)), y.astype(int)].mean()
        case "poisson":
            return 2 * np.mean(special.xlogy(y, y) - y * F - y + np.exp(F))
        case "regression":
            return np.sqrt(np.mean((y - F) ** 2))
    return float(users_loss(task)(y, F).mean())


def timed(function, *args):
    began = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - began, result


def compare(name, task, depth, train, test):
    first = timed(taylorjax, task, *train, depth)[0]
    seconds, losses = {}, {}
    for repeat in range(5):
        for library in [taylorjax, *PEERS]:
            # Repeats go to the libraries that are in the race.
            label = library.__name__
            if repeat and (seconds[label] * repeat > 6 or seconds[label] > 1.5 * sorted(seconds.values())[1]):
                continue
            time.sleep(0.1)  # OpenMP's threads spin for a while after their work
            took, predict = timed(library, task, *train, depth)
            seconds[label] = min(took, seconds.get(label, np.inf))
            losses[label] = losses.get(label) or test_loss(task, test[1], predict(test[0]))
    ours, our_loss = seconds.pop("taylorjax"), losses["taylorjax"]
    fastest = min([peer for peer in seconds if losses[peer] <= 1.01 * our_loss] or seconds, key=seconds.get)
    print(
        f"| {name} | {first:.2f} | {ours:.3f} | {fastest} {seconds[fastest]:.3f} | {seconds[fastest] / ours:.1f}× "
        f"| {our_loss / losses[fastest] - 1:+.1%} | "
        + ", ".join(
            f"{peer} {took:.2f} ({losses[peer] / our_loss - 1:+.1%})" for peer, took in seconds.items()
        )
        + " |",
        flush=True,
    )


def prediction():
    train, (X, _) = table("binary", 100_000, 32), table("binary", 100_000, 32, seed=2)
    models = [library("binary", *train, 6) for library in (taylorjax, xgboost)]
    for rows, repeats in [(100_000, 15), (1, 2000)]:
        ours, theirs = np.inf, np.inf
        for _ in range(3):
            time.sleep(0.1)
            best = [np.median([timed(predict, X[:rows])[0] for _ in range(repeats)]) for predict in models]
            ours, theirs = np.minimum(best, (ours, theirs))
        print(
            f"predict {rows:,} rows: {ours * 1e3:.3f} ms, XGBoost {theirs * 1e3:.3f} ms, {theirs / ours:.1f}×"
        )


def script(library, rows, columns):
    """Import, fit and predict, as a script would; print the seconds and the peak memory above the input."""
    X, y = table("binary", int(rows), int(columns))
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the data
    before = peak_mebibytes()
    seconds, _ = timed(lambda: globals()[library]("binary", X, y, 6)(X[:100_000]))
    print(seconds, peak_mebibytes() - before)


def peak_mebibytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def whole_scripts(rows, columns, repeats):
    def run(library):
        command = [sys.executable, __file__, "--script", library, str(rows), str(columns)]
        return np.array(
            subprocess.run(command, check=True, capture_output=True, text=True).stdout.split(), float
        )

    ours, theirs = np.min([[run("taylorjax"), run("xgboost")] for _ in range(repeats)], axis=0)
    print(
        f"whole script, {rows:,} × {columns}: {ours[0]:.2f} s and {ours[1]:.0f} MiB, "
        f"XGBoost {theirs[0]:.2f} s and {theirs[1]:.0f} MiB",
        flush=True,
    )


def growth():
    import taylorjax as tj

    seconds = []
    for rows in (500_000, 5_000_000):
        X, y = table("binary", rows, 32)
        tj.boost(users_loss("binary"), X, y, rounds=1)
        seconds.append(timed(taylorjax, "binary", X, y, 6)[0])
    print(
        f"warm fit at ten times the rows: {seconds[1]:.1f} s, {seconds[1] / seconds[0]:.1f} times as long",
        flush=True,
    )


def main(tabular=None, only=None):
    def wanted(name):
        return not only or name in only

    print(
        "| Fit | First call, s | Warm, s | Fastest equal peer, s | Ratio | Our loss | Peers, s (their loss) |"
    )
    for name, (task, rows, columns, depth) in SYNTHETIC.items():
        if wanted(name):
            make = functools.partial(table, task, classes=CLASSES.get(name, 5))
            train, test = make(rows, columns), make(100_000, columns, seed=2)
            compare(f"{name}: {task}, {rows:,} × {columns}, depth {depth}", task, depth, train, test)
    for name in filter(wanted, REAL if tabular else []):
        from tabular import load

        task, X, y, _ = load(tabular, name)
        held = np.random.default_rng(0).random(len(X)) < 0.2
        compare(name, task, 6, (X[~held], y[~held]), (X[held], y[held]))
    if wanted("predict"):
        prediction()
    if wanted("scripts"):
        whole_scripts(20_000, 20, repeats=3)
        whole_scripts(500_000, 32, repeats=2)
    if wanted("growth"):
        growth()
        whole_scripts(5_000_000, 32, repeats=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tabular")
    parser.add_argument("--only", nargs="+", choices=[*SYNTHETIC, *REAL, "predict", "scripts", "growth"])
    parser.add_argument("--script", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.script:
        script(*arguments.script)
    else:
        main(arguments.tabular, arguments.only)
