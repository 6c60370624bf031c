"""Boosting on a GPU beside XGBoost's `device="cuda"`: 100 trees of depth 6, binning included.

    XLA_PYTHON_CLIENT_PREALLOCATE=false python experiments/benchmarks/accelerator.py [ROWS]

It needs the CUDA builds of jax and xgboost, and CuPy to hand XGBoost an array that is already on the GPU.
"""

import sys
import time

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import xgboost
from synthetic import table

import taylorjax as tj


def log_loss(y, F):
    return jnp.logaddexp(0, F) - y * F


def ours(X, y):
    forest = tj.boost(log_loss, X, y, rounds=100)
    return lambda X: jax.block_until_ready(forest.predict(X))


def theirs(X, y):
    options = {"device": "cuda", "objective": "binary:logistic", "eta": 0.1, "max_depth": 6}
    booster = xgboost.train(options, xgboost.QuantileDMatrix(X, y), 100)

    def predict(X):
        scores = booster.inplace_predict(X, predict_type="margin")
        cupy.cuda.Device().synchronize()
        return scores

    return predict


def seconds(function, *args):
    """The first call's time, the best of two more, and the result."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        result = function(*args)
        times.append(time.perf_counter() - began)
    return times[0], min(times[1:]), result


def main(rows):
    X, y = table("binary", rows, 32)
    X_test, y_test = table("binary", 1_000_000, 32, seed=2)
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}, xgboost {xgboost.__version__}, {rows:,} × 32"
    )
    for name, fit, to_gpu in [("taylorjax", ours, jnp.asarray), ("XGBoost", theirs, cupy.asarray)]:
        for place, move in [("host", np.asarray), ("GPU", to_gpu)]:
            first, warm, predict = seconds(fit, move(X), move(y))
            print(f"{name}, data on the {place}: first fit {first:.2f} s, warm {warm:.2f} s", flush=True)
        _, warm, scores = seconds(predict, to_gpu(X_test))
        loss = log_loss(y_test, jnp.asarray(scores)).mean()
        print(f"{name}: test loss {loss:.4f}; 1,000,000 rows on the GPU scored in {warm * 1e3:.1f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
