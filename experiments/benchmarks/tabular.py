"""Test loss and time with default settings, beside XGBoost, LightGBM, CatBoost and NGBoost.

    python experiments/benchmarks/tabular.py FOLDER [--part defaults normal quantile] [--sets NAME ...]

FOLDER holds the data sets as CSV files and an index.json that gives each one's task, target and categorical
columns. Every library gets the same folds: five of five below 10,000 rows, and the first of five above.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import metrics
from sklearn.model_selection import KFold

import taylorjax as tj

NORMAL_SETS = ["concrete", "power_plant", "protein", "wine_red"]


def load(folder, name):
    """The task, features, target and exposure (1 where the set has none)."""
    about = json.loads((Path(folder) / "index.json").read_text())[name]
    frame = pd.read_csv(Path(folder) / about["file"])
    y = frame[about["target"]]
    if about["task"] == "binary":
        y = y == about["positive"]
    elif about["task"] == "multiclass":
        y = y.astype("category").cat.codes
    X = frame.drop(columns=[about["target"], *about["drop"], *about["extra"].values()])
    X[about["categorical"]] = X[about["categorical"]].astype("str").astype("category")
    exposure = frame[about["extra"]["exposure"]] if "exposure" in about["extra"] else np.ones(len(y))
    return about["task"], X, np.asarray(y, float), np.asarray(exposure)


def taylorjax(task, X, y, exposure, X_test, **options):
    losses = tj.losses
    named = {"regression": losses.squared_error, "binary": losses.log_loss, "multiclass": losses.softmax}
    named |= {"count": losses.poisson, "normal": losses.normal}
    target = {"count": y, "exposure": exposure} if task == "count" else y
    return tj.boost(named.get(task) or losses.quantile(task), X, target, **options).predict_response(X_test)


def fit_peer(model, task, X, y, exposure, X_test):
    if task in ("binary", "multiclass"):
        p = model.fit(X, y.astype(int)).predict_proba(X_test).astype(float)
        return p[:, 1] if task == "binary" else p / p.sum(1, keepdims=True)
    # A rate weighted by exposure has the same Poisson likelihood as a count with an offset.
    return model.fit(X, y / exposure, sample_weight=exposure).predict(X_test)


def xgboost(task, *data):
    from xgboost import XGBClassifier, XGBRegressor

    options = {"objective": "count:poisson"} if task == "count" else {}
    kind = XGBClassifier if task in ("binary", "multiclass") else XGBRegressor
    return fit_peer(kind(enable_categorical=True, **options), task, *data)


def lightgbm(task, *data):
    from lightgbm import LGBMClassifier, LGBMRegressor

    options = {"objective": "poisson"} if task == "count" else {}
    options = {"objective": "quantile", "alpha": task} if isinstance(task, float) else options
    kind = LGBMClassifier if task in ("binary", "multiclass") else LGBMRegressor
    return fit_peer(kind(verbose=-1, **options), task, *data)


def catboost(task, X, y, exposure, X_test):
    from catboost import CatBoostClassifier, CatBoostRegressor

    names = list(X.select_dtypes("category"))
    X, X_test = (x.assign(**{name: x[name].cat.codes for name in names}) for x in (X, X_test))
    options = {"loss_function": "Poisson"} if task == "count" else {}
    kind = CatBoostClassifier if task in ("binary", "multiclass") else CatBoostRegressor
    model = kind(cat_features=names, verbose=0, allow_writing_files=False, **options)
    return fit_peer(model, task, X, y, exposure, X_test)


def ngboost(task, X, y, exposure, X_test):
    from ngboost import NGBRegressor

    fitted = NGBRegressor(verbose=False, random_state=0).fit(X.to_numpy(), y).pred_dist(X_test.to_numpy())
    return np.column_stack([fitted.params["loc"], fitted.params["scale"]])


def test_loss(task, y, exposure, response):
    match task:
        case "regression":
            return metrics.root_mean_squared_error(y, response)
        case "binary" | "multiclass":
            return metrics.log_loss(y, response)
        case "count":
            mean = response * exposure
            return 2 * np.mean(special.xlogy(y, y / mean) - y + mean)
        case "normal":
            return -stats.norm.logpdf(y, *response.T).mean()
    return metrics.mean_pinball_loss(y, response, alpha=task)


def cross_validate(library, task, X, y, exposure, **options):
    """The mean test loss, and the mean seconds for one fit and prediction, compilation included."""
    folds = list(KFold(5, shuffle=True, random_state=0).split(X))[: 5 if len(X) < 10_000 else 1]
    losses, began = [], time.perf_counter()
    for train, test in folds:
        response = library(task, X.iloc[train], y[train], exposure[train], X.iloc[test], **options)
        losses.append(test_loss(task, y[test], exposure[test], response))
    return float(np.mean(losses)), (time.perf_counter() - began) / len(folds)


def cases(folder, part):
    """Each (set, task) of one part of the benchmark, and the peers for it."""
    tasks = {
        name: about["task"] for name, about in json.loads((Path(folder) / "index.json").read_text()).items()
    }
    if part == "normal":
        return [(name, "normal") for name in NORMAL_SETS if name in tasks], [ngboost]
    if part == "quantile":
        return [(name, q) for name in tasks if tasks[name] == "regression" for q in (0.1, 0.9)], [lightgbm]
    return [(name, task) for name, task in tasks.items() if task != "survival"], [xgboost, lightgbm, catboost]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--part", nargs="+", default=["defaults", "normal", "quantile"])
    parser.add_argument("--sets", nargs="+")
    arguments = parser.parse_args()
    for part in arguments.part:
        chosen, peers = cases(arguments.folder, part)
        libraries, results = [taylorjax, *peers], []
        print(f"\n| {part} | " + " | ".join(library.__name__ for library in libraries) + " |")
        for name, task in chosen:
            if name in (arguments.sets or [name]):
                data = load(arguments.folder, name)[1:]
                results.append([cross_validate(library, task, *data) for library in libraries])
                cells = " | ".join(f"{loss:.5g} ({seconds:.1f} s)" for loss, seconds in results[-1])
                print(f"| {name}, {task} | {cells} |", flush=True)
        for index, peer in enumerate(peers if results else [], 1):
            ours, theirs = np.array(results)[:, 0], np.array(results)[:, index]
            loss, seconds = stats.gmean(ours / theirs)
            total = ours[:, 1].sum() / theirs[:, 1].sum()
            print(
                f"Ours over {peer.__name__}, as geometric means: loss {loss:.3f}, time {seconds:.2f}", end=" "
            )
            print(f"(of the total time, {total:.2f})")


if __name__ == "__main__":
    main()
