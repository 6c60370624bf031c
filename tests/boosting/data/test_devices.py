"""Several devices and several processes give the one-device model."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np

DATA = """
import numpy as np, pandas as pd, taylorjax as tj
random = np.random.default_rng(0)
X = pd.DataFrame({"a": random.normal(size=1501), "b": random.integers(0, 300, 1501).astype(str)})
X["c"] = np.where(np.arange(1501) > 1000, "late", random.choice(["p", "q"], 1501))
y = np.sin(2 * X["a"]) + (X["c"] == "late") + X["b"].astype(int) % 2 + 0.3 * random.normal(size=1501)
X.loc[::7, "a"] = np.nan
weights = random.uniform(0, 1, 1501)
def fit(loss, rows=slice(None), **options):
    forest = tj.boost(loss, X[rows], y[rows], weights[rows], max_depth=2, learning_rate=0.5, **options)
    return forest.predict(X)
"""


def test_two_devices_give_the_one_device_model(run_script):
    source = """
from taylorjax.boosting import kernels
loss = tj.losses.quantile(0.3)
one, two = fit(loss, rounds=9, subsample=0.7), fit(loss, rounds=9, subsample=0.7, devices=2)
kernels.for_training = lambda *_: kernels.IN_JAX
print(np.abs(one - two).max(), np.abs(one - fit(loss, rounds=9, subsample=0.7, devices=2)).max(), one.std())
"""
    *differences, spread = map(float, run_script(DATA + source, JAX_NUM_CPU_DEVICES="2").split())
    assert max(differences) < 1e-8 < 0.3 < spread


def test_two_processes_agree_on_the_one_device_model_and_fail_together(run_script):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def process(rank):
        source = f"""
import jax
address = "127.0.0.1:{port}"
jax.distributed.initialize(address, 2, {rank}, coordinator_bind_address=address)
{DATA}
loss = tj.losses.squared_error
alone = fit(loss, devices=jax.local_devices())
for cut in (400, 0):
    print("difference", np.abs(alone - fit(loss, [slice(cut), slice(cut, None)][{rank}])).max())
from scipy import sparse
S, groups = sparse.csr_array(random.poisson(0.3, (1501, 9))), np.sqrt(np.arange(1501)).astype(int)
def rank(rows, **options):
    options |= dict(groups=groups[rows], max_depth=2, max_rounds=6, metric=lambda y, F: -np.mean(y * F))
    forest = tj.boost(tj.losses.ranking, S[rows], S[rows][:, :2].sum(1), **options)
    return np.append(forest.predict(S), forest.history["metric"])
together = rank([slice(400), slice(400, None)][{rank}])
print("difference", np.abs(rank(slice(None), devices=jax.local_devices()) - together).max(), together.std())
try:
    rank([slice(410), slice(410, None)][{rank}])
except ValueError as error:
    print(error)
y[5] = np.nan if {rank} else y[5]
try:
    fit(loss)
except ValueError as error:
    print(error)
"""
        return run_script(source).splitlines()

    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(process, range(2)))
    for lines in outputs:
        differences = [float(line.split()[1]) for line in lines if line.startswith("difference")]
        np.testing.assert_allclose(differences, [0, 0, 0], atol=1e-8)
        assert float(lines[-3].split()[2]) > 0.01 and "rows in several processes" in lines[-2]
        assert "y is NaN or missing at row 5" in lines[-1]
    assert "process 1" in outputs[0][-1]


def test_an_estimator_with_interactions_an_offset_and_a_metric_on_two_devices(run_script):
    source = """
import xgboost
from taylorjax.estimators import BoostingRegressor
X, offset = X.assign(b=X["b"].astype(int) % 2, c=X["c"] == "late").to_numpy(float), np.cos(np.arange(1501))
options = dict(rounds=9, max_depth=3, interactions=[[0, 1]], metric=tj.losses.absolute_error, validation=0.2)
one, two = (BoostingRegressor(devices=n, **options).fit(X, {"y": y, "offset": offset}) for n in (1, 2))
np.testing.assert_allclose(two.predict(X, offset), one.predict(X, offset), atol=1e-9)
np.testing.assert_allclose(two.forest_.history["metric"], one.forest_.history["metric"])
forest, nodes = two.forest_, two.forest_.to_frame().dropna(subset="feature")
np.testing.assert_allclose(forest.shap_values(X).sum(1) + offset, two.predict(X, offset))
exported = forest.to_xgboost().predict(xgboost.DMatrix(X, base_margin=offset))
np.testing.assert_allclose(exported, two.predict(X, offset), atol=1e-5)
print(*sorted({"".join(sorted(set(names))) for _, names in nodes.groupby("round")["feature"]}))
"""
    trees = set(run_script(DATA + source, JAX_NUM_CPU_DEVICES="2").split())
    assert "x0x1" in trees and trees <= {"x0", "x1", "x0x1", "x2"}
