"""The Numba kernels against the plain JAX ones, which are also the accelerator path."""

import functools
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pandas as pd
import pytest
import threadpoolctl

import taylorjax as tj
from taylorjax.boosting import kernels
from taylorjax.boosting.data.bins import BinnedColumn, stack
from taylorjax.boosting.data.edges import quantile_edges
from taylorjax.boosting.data.schema import matrix_of
from taylorjax.boosting.kernels import portable_tables
from taylorjax.boosting.kernels.cpu import CpuKernels, abi, compiling, ffi
from taylorjax.boosting.kernels.portable import PortableKernels
from taylorjax.boosting.train import compiled
from taylorjax.boosting.tree.layout import MISSING, Binning
from taylorjax.inputs.tables.table import read_table


def mixed_table(rows=6000, numbers=9):
    random = np.random.default_rng(0)
    values = random.normal(size=(rows, numbers))
    y = values[:, 0] + np.sin(3 * values[:, 1]) + 0.3 * random.normal(size=rows)
    values[:, 1:4][random.random((rows, 3)) < 0.2] = np.nan
    X = pd.DataFrame(values).assign(few=random.integers(0, 9, rows), many=random.integers(0, 400, rows))
    y += np.cos(X["few"] * 2.0) + (X["many"] % 2)
    return X.astype({"few": "category", "many": "category"}), y.to_numpy(), random.uniform(0.2, 3, rows)


def fit_with(chosen, monkeypatch, *args, **options):
    monkeypatch.setattr(kernels, "for_training", lambda *_: chosen)
    monkeypatch.setattr(type(chosen), "suited_to", lambda self, *_: self)
    with jax.default_device(jax.devices("cpu" if isinstance(chosen, CpuKernels) else None)[0]):
        return tj.boost(*args, **options)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (tj.losses.squared_error, {"subsample": 0.7, "colsample": 0.5, "min_leaf": 7, "monotone": {0: 1}}),
        (tj.losses.quantile([0.2, 0.8]), {"validation": 0.2}),
    ],
)
def test_both_kernels_grow_the_same_forest(loss, options, monkeypatch):
    data, options = mixed_table(), {"rounds": 8, "max_depth": 4} | options
    native = fit_with(CpuKernels(2), monkeypatch, loss, *data, **options)
    plain = fit_with(PortableKernels(paired="monotone" in options), monkeypatch, loss, *data, **options)
    np.testing.assert_array_equal(native.trees.column, plain.trees.column)
    np.testing.assert_array_equal(native.trees.moves, plain.trees.moves)
    np.testing.assert_allclose(native.trees.value, plain.trees.value, atol=1e-7)
    np.testing.assert_allclose(native.history["train"], plain.history["train"], rtol=1e-8)


def test_the_thread_count_changes_no_bit(monkeypatch):
    data, options = mixed_table(rows=40_000, numbers=70), {"rounds": 3, "subsample": 0.8}
    one, many = (
        fit_with(CpuKernels(n), monkeypatch, tj.losses.squared_error, *data, **options) for n in (1, 7)
    )
    jax.tree.map(np.testing.assert_array_equal, one.trees, many.trees)


@pytest.mark.parametrize("depth", [4, 10])
@pytest.mark.parametrize("columns", [slice(0, 9), slice(None)])
def test_both_kernels_predict_alike_and_as_in_training(depth, columns):
    X, y, _ = mixed_table()
    X = X.iloc[:, columns].drop(columns="many", errors="ignore")
    forest = tj.boost(tj.losses.squared_error, X, y, rounds=5, max_depth=depth)
    values = matrix_of(read_table(X), forest.schema)
    expected = portable_tables.scores(values, forest.binning, forest.trees, forest.start)[0]
    np.testing.assert_allclose(forest.predict(X), expected, atol=1e-13)
    assert forest.predict(X[:1]) == forest.predict(X)[0]
    assert np.mean((y - expected) ** 2) / 2 == pytest.approx(forest.history["train"][-1])


@pytest.mark.parametrize("rows", [5, 5000])
def test_both_kernels_bin_as_searchsorted_does(rows):
    random = np.random.default_rng(0)
    x = random.normal(size=5000)
    values = np.column_stack(
        [x, np.exp(20 * x), x * 4e307, x * 1e-305, np.round(x), x > 0, np.where(x > 1, np.inf, x)]
    )
    columns = [
        BinnedColumn(
            index, quantile_edges(column, None, np.inf, -np.inf), np.empty(0, np.uint8), False, False
        )
        for index, column in enumerate(values.T)
    ]
    values[:3] = [[np.nan], [np.inf], [-np.inf]]
    values[3], values = [column.edges[-1] for column in columns], values[:rows]
    expected = np.array([np.searchsorted(c.edges, values[:, c.feature], side="right") for c in columns])
    expected[:, 0] = MISSING
    for each in kernels.ON_HOST, kernels.IN_JAX:
        np.testing.assert_array_equal(
            each.bin_rows([(values, np.arange(rows))], stack(columns), rows), expected
        )


def test_the_accelerator_program_lowers_for_cuda_without_the_host(monkeypatch):
    calls, run_rounds = [], compiled.run_rounds

    def record(*args):
        calls.append((*args[:2], *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args[2:])))
        return run_rounds(*args)

    monkeypatch.setattr(compiled, "run_rounds", record)
    X, y, _ = mixed_table()
    fit_with(PortableKernels(), monkeypatch, tj.losses.absolute_error, X, y, rounds=1, max_depth=2)
    program = jax.export.export(jax.jit(run_rounds.__wrapped__, static_argnums=(0, 1)), platforms=["cuda"])(
        *calls[0]
    ).mlir_module()
    assert "stablehlo.while" in program
    assert "custom_call" not in program


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("API_MAJOR 0", "API_MAJOR 1"),
        ("struct XLA_FFI_Buffer {", "struct XLA_FFI_Buffer { void* new;"),
        ("Rets", "Outs"),
    ],
)
def test_another_ffi_gets_the_plain_jax_kernels(old, new, tmp_path, monkeypatch):
    assert isinstance(kernels.for_training(cpu := jax.devices("cpu")[:1], 1, 1), CpuKernels)
    header = (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text()
    (tmp_path / "xla/ffi/api").mkdir(parents=True)
    (tmp_path / "xla/ffi/api/c_api.h").write_text(header.replace(old, new))
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: tmp_path)
    monkeypatch.setattr(abi, "matches_jaxlib", abi.matches_jaxlib.__wrapped__)
    assert kernels.for_training(cpu, 1, 1) is kernels.IN_JAX and not kernels.can_scan(cpu)


@compiling.inner
def greedy(turn, size, out):
    out[turn.task] = np.ones(size[turn.task])[-1]


def test_a_failed_allocation_reaches_the_caller():
    with jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(lambda size: ffi.call(greedy, (2, 2), 2, (size,), (jax.ShapeDtypeStruct((2,), float),)))
        with pytest.raises(jax.errors.JaxRuntimeError, match="lack of memory"):
            jax.block_until_ready(run(np.array([1, 2**58])))
        assert run(np.array([1, 5]))[0].tolist() == [1, 1]


def test_a_full_disk_only_loses_the_cache(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(numba.core.caching.IndexDataCacheFile, "save", full)
    assert compiling.threadable(lambda x: x + 1)(2) == 3
    assert compiling.cached(functools.partial(numba.cfunc, "int64(int64)"), lambda x: 2 * x).ctypes(4) == 8


def test_other_numba_code_learns_nothing_about_jnp():
    with pytest.raises(numba.TypingError):
        numba.njit(lambda x: jnp.maximum(x, 0.0))(1.0)


def test_threadpoolctl_limits_the_threads():
    before = kernels.thread_count()
    with threadpoolctl.threadpool_limits(1):
        assert kernels.thread_count() == 1
    assert kernels.thread_count() == before


def test_columns_are_paired_only_on_long_tables_without_a_crowded_bin():
    even = np.random.default_rng(0).integers(0, 255, (2, 1_000_000), np.uint8)
    assert kernels.IN_JAX.suited_to(even, 1_000_000).paired
    assert not kernels.IN_JAX.suited_to(even, 999).paired
    assert not kernels.IN_JAX.suited_to(even // 100, 1_000_000).paired


def test_the_cache_digest_covers_every_file_that_is_compiled_into_a_kernel():
    files = {Path(inspect.getfile(record)) for record in (Binning, compiling.choice.Node, compiling.scalar)}
    files |= set(Path(ffi.__file__).parent.rglob("*.py"))
    assert len(files) > 10 and files == set(compiling.SOURCES)
