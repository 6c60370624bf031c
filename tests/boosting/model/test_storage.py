import contextlib
import json
import os
import pickle
import struct
import zlib
from pathlib import Path

import jax
import joblib
import numpy as np
import pytest

import taylorjax as tj

SAVED = Path(__file__).parents[1] / "saved"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tjx"


def sealed(content):
    return bytes(content[:-4]) + struct.pack("<I", zlib.crc32(content[:-4]))


def with_header(content, change):
    (length,) = struct.unpack_from("<Q", content, 12)
    text = change(content[20 : 20 + length])
    return sealed(content[:12] + struct.pack("<Q", len(text)) + text + content[20 + length :])


def test_a_loaded_forest_is_the_same_forest(forest, table, path):
    forest.save(path)
    loaded = tj.load(str(path))
    assert loaded.predict_response(table[0]).tobytes() == forest.predict_response(table[0]).tobytes()
    assert (loaded.schema, loaded.link, repr(loaded)) == (forest.schema, forest.link, repr(forest))
    assert loaded.importance() == forest.importance()
    np.testing.assert_equal(loaded.history, forest.history)
    assert os.listdir(path.parent) == [path.name]


def test_a_forest_of_a_lambda_predicts_the_same_bits_in_a_bare_float32_process(table, path, run_script):
    X, y = table[0].to_numpy()[:, :2].astype(float), table[1]
    forest = tj.boost(lambda y, F: (y - F) ** 2 / 2, X, y, rounds=6, max_depth=4)
    forest.save(path)
    printed = run_script(
        f"""
        import sys
        sys.modules.update(dict.fromkeys(["sklearn", "xgboost", "shap", "matplotlib", "pandas"]))
        import taylorjax as tj
        print(tj.load({str(path)!r}).predict([[0.3, 1.0], [-1.0, None]]).tobytes().hex())
        try:
            import taylorjax.estimators
        except ImportError as error:
            print(error)
        """,
        JAX_ENABLE_X64="0",
    )
    assert printed.split()[0] == forest.predict([[0.3, 1.0], [-1.0, None]]).tobytes().hex()
    assert "'sklearn' extra" in printed


@pytest.mark.parametrize("version", [1, 2])
def test_every_format_version_still_opens(version):
    # These files stand for every model that users have saved. Never write them again.
    record = json.loads((SAVED / f"version{version}.json").read_text())
    forest = tj.load(SAVED / f"version{version}.tjx")
    np.testing.assert_equal(forest.witnesses, record.get("witnesses"))
    X = record["X"] | {"day": np.array(record["X"]["day"], "datetime64[D]")}
    assert forest.predict(X).tolist() == record["scores"]
    np.testing.assert_allclose(forest.predict_response(X), record["responses"], rtol=1e-12)


def test_a_failed_save_leaves_the_old_file_whole(forests, path, monkeypatch):
    forests["squared"].save(path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        forests["binary"].save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_saving_again_keeps_links_and_permissions(forests, path):
    forests["squared"].save(path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    forests["binary"].save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, tj.load(path).link) == (True, 0o600, "logit")
    with pytest.raises(OSError, match="not a regular file"):
        forests["binary"].save(path.parent)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: pickle.dumps([1]), "not a saved taylorjax forest"),
        (lambda content: content[:5], "truncated"),
        (lambda content: content[:-1], "truncated"),
        (lambda content: content + b"\n", "checksum"),
        (lambda content: content.replace(b"\n", b"\r\n"), "checksum"),
        (lambda content: content[:8] + b"\3" + content[9:], "version 3.*upgrade"),
        (lambda content: with_header(content, lambda text: b"[" * 100_000), "corrupt"),
        (lambda c: with_header(c, lambda text: text.replace(b'"rounds": ', b'"rounds": 99999999')), "sizes"),
    ],
)
def test_a_damaged_file_gets_a_clear_error(path, damage, message):
    path.write_bytes(damage((SAVED / "version1.tjx").read_bytes()))
    with pytest.raises(ValueError, match=message):
        tj.load(path)


def test_any_wrong_header_field_is_refused(path):
    content = (SAVED / "version1.tjx").read_bytes()
    header = json.loads(content[20 : 20 + struct.unpack_from("<Q", content, 12)[0]])
    for wrong in (-1, 10**30, 1.5, [[]], {"a": "b"}):
        changes = [{name: wrong} for name in header]
        changes += [
            {"features": [f | {name: wrong} for f in header["features"]]} for name in header["features"][0]
        ]
        for change in changes:
            path.write_bytes(
                with_header(content, lambda _, change=change: json.dumps(header | change).encode())
            )
            with pytest.raises(ValueError, match="corrupt"):
                tj.load(path)


def test_fuzzed_files_with_a_good_checksum_are_refused_or_safe(path):
    content, random = (SAVED / "version1.tjx").read_bytes(), np.random.default_rng(0)
    record = json.loads((SAVED / "version1.json").read_text())
    # Most of the file is the padding of bin edges, where any change is caught.
    places = np.flatnonzero(~np.isin(np.frombuffer(content, np.uint8), (0, 0xF8, 0x7F)))
    opened = 0
    for _ in range(1500):
        fuzzed = bytearray(content)
        for place in random.choice(places, random.integers(1, 4)) + random.integers(-4, 1):
            fuzzed[place] = random.choice([0, 1, 127, 128, 255, random.integers(256)])
        path.write_bytes(sealed(fuzzed))
        with contextlib.suppress(ValueError):
            forest = tj.load(path)
            opened += 1
            column, binning = forest.trees.column, forest.binning
            assert -1 <= column.min() <= column.max() < len(binning.feature)
            assert not forest.trees.moves[:, 1:][column[:, 1:] < 0].any()
            assert 0 <= binning.feature.min() <= binning.feature.max() < len(forest.feature_names)
            assert 0 <= binning.offsets.min() <= binning.offsets.max() <= len(binning.lookup)
            X = record["X"] | {"day": np.array(record["X"]["day"], "datetime64[D]")}
            with np.errstate(all="ignore"):
                assert forest.predict(X).shape == np.shape(record["scores"])
    assert 100 < opened < 1400


def test_forests_pickle_and_memory_map(forests, table, path):
    forest, X = forests["mixed"], table[0]
    expected = forest.predict(X)
    joblib.dump(forest, path)
    for copy in (pickle.loads(pickle.dumps(forest)), joblib.load(path, mmap_mode="r")):
        np.testing.assert_array_equal(copy.predict(X), expected)


def test_a_forest_that_passed_through_jax_saves(forests, table, path):
    jax.jit(lambda forest: forest)(forests["classes"]).save(path)
    np.testing.assert_array_equal(tj.load(path).predict(table[0]), forests["classes"].predict(table[0]))


def test_witnesses_with_the_chained_hash_still_know_their_rows():
    X = np.sin(np.arange(600.0)).round(3).reshape(200, 3)
    saved = np.array(
        [918251592, 1391822040, 1315639020, 2330987382], np.uint32
    )  # of every fiftieth row, as commit 654a7ce wrote them
    first = tj.Forest(
        **tj.boost(tj.losses.squared_error, X, X[:, 0], rounds=2).__getstate__() | {"witnesses": saved}
    )
    for rows, is_new in (X, False), (X + 1, True):
        forest = tj.boost(tj.losses.squared_error, rows, X[:, 0], start=first, max_rounds=2)
        assert ("validation" in forest.history) == is_new
