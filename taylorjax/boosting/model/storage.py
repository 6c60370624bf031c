"""The file of a saved forest: a preamble, a JSON header, raw arrays and a checksum. See docs/ecosystem.md."""

import dataclasses
import json
import math
import os
import shutil
import struct
import uuid
import zlib
from pathlib import Path
from typing import Any, get_args

import numpy as np

from taylorjax.boosting.data.feature import Feature
from taylorjax.boosting.data.schema import Absent, Schema
from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.model.nodes import live_nodes, parents
from taylorjax.boosting.options import MAX_DEPTH, MAX_OUTPUTS
from taylorjax.boosting.tree.layout import MISSING, NO_SPLIT, SET_BYTES, Binning, Trees
from taylorjax.inputs.tables.columns import Kind
from taylorjax.losses.loss import link_function

MAGIC = b"TAYLORJX"
VERSION = 2
_PREAMBLE = struct.Struct("<8sIQ")  # magic, version, length of the header
_CHECKSUM = struct.Struct("<I")
_SIZES = ("outputs", "rounds", "depth", "columns", "lookup", "live", "witnesses")


def write(forest: Contents, path: str | os.PathLike[str]) -> None:
    """Write beside `path` and rename, so that a failure leaves any earlier file whole."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it exists and is not a regular file")
    content = _encode(forest)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> Contents:
    """The fields of the saved forest, all checked."""
    with Path(path).open("rb") as file:
        preamble = file.read(_PREAMBLE.size)
        if not preamble or not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise ValueError(f"{path} is {'not a saved taylorjax forest' if preamble else 'empty'}")
        content = preamble + file.read()
    if len(content) < _PREAMBLE.size + _CHECKSUM.size:
        raise ValueError(f"{path} is truncated")
    _, version, header_length = _PREAMBLE.unpack(preamble)
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than the {VERSION} that this release reads; "
            "upgrade taylorjax"
        )
    covered = memoryview(content)[: -_CHECKSUM.size]
    if _CHECKSUM.pack(zlib.crc32(covered)) != content[-_CHECKSUM.size :]:
        raise ValueError(f"{path} is truncated or corrupt: its checksum does not match")
    try:
        _require(version > 0, "there is no format version 0")
        body = covered[_PREAMBLE.size :]
        header = json.loads(bytes(body[:header_length]))
        _require(isinstance(header, dict), "its header lacks a field")
        return _decode(header | {"witnesses": 0} if version == 1 else header, body[header_length:])
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _layout(header: dict[str, Any]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and shape of each array, in the file's order."""
    outputs, rounds, depth, columns, lookup, live, witnesses = (header[name] for name in _SIZES)
    return {
        "start": ("<f8", (outputs,)),
        "mixing": ("<f8", (outputs, outputs)),
        "feature": ("<i8", (columns,)),
        "edges": ("<f8", (columns, MISSING)),
        "offsets": ("<i8", (columns + 1,)),
        "lookup": ("u1", (lookup,)),
        "column": ("<i4", (rounds * outputs, 1 << depth)),
        "moves": ("u1", (live, SET_BYTES)),
        "gain": ("<f8", (live,)),
        "value": ("<f8", (live,)),
        "rows": ("<f8", (live,)),
        **{f"history {name}": ("<f8", (length,)) for name, length in header["history"].items()},
        "witnesses": ("<u4", (witnesses,)),
    }


def _encode(forest: Contents) -> bytes:
    live, witnesses = live_nodes(forest.trees), () if forest.witnesses is None else forest.witnesses
    header = {
        "outputs": forest.outputs,
        "rounds": forest.rounds,
        "depth": live.shape[1].bit_length() - 1,
        "columns": len(forest.binning.feature),
        "lookup": len(forest.binning.lookup),
        "live": int(live.sum()),
        "witnesses": len(witnesses),
        "history": {name: len(curve) for name, curve in forest.history.items()},
        "link": forest.link,
        "named": forest.schema.named,
        "absent": forest.schema.absent,
        "features": [
            {k: v for k, v in dataclasses.asdict(f).items() if v is not False} for f in forest.schema.features
        ],
    }
    arrays = {
        "start": forest.start,
        "mixing": forest.mixing,
        "witnesses": witnesses,
        **forest.binning._asdict(),
        **{name: a if name == "column" else a[live] for name, a in forest.trees._asdict().items()},
        **{f"history {name}": curve for name, curve in forest.history.items()},
    }
    text = json.dumps(header).encode()
    body = (np.asarray(arrays[name], dtype).tobytes() for name, (dtype, _) in _layout(header).items())
    content = b"".join([_PREAMBLE.pack(MAGIC, VERSION, len(text)), text, *body])
    return content + _CHECKSUM.pack(zlib.crc32(content))


def _decode(header: Any, data: memoryview) -> Contents:
    _check_header(header)
    layout = _layout(header)
    sizes = [np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout.values()]
    _require(sum(sizes) == len(data), "its arrays do not have the sizes that its header gives")
    arrays = {
        name: np.frombuffer(data[end - size : end], dtype).astype(np.dtype(dtype).name).reshape(shape)
        for (name, (dtype, shape)), size, end in zip(layout.items(), sizes, np.cumsum(sizes), strict=True)
    }
    for name in ("start", "mixing", "value", "rows"):
        _require(np.isfinite(arrays[name]).all(), f"{name} is not finite")
    features = tuple(
        Feature(f["name"], f["kind"], tuple(f["categories"]), f.get("ordered", False))
        for f in header["features"]
    )
    binning = Binning(*(arrays[name] for name in Binning._fields))
    _check_binning(binning, features)
    trees = _spread(Trees(*(arrays[name] for name in Trees._fields)), header["columns"])
    history = {name: arrays[f"history {name}"] for name in header["history"]}
    schema = Schema(features, header["named"], header.get("absent"))
    witnesses = arrays["witnesses"] if header["witnesses"] else None
    return Contents(
        arrays["start"], arrays["mixing"], binning, trees, history, schema, header["link"], witnesses
    )


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _has_fields(record: object, **types: tuple[type, ...] | type) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(k, ...), t) for k, t in types.items())


def _check_header(header: Any) -> None:
    _require(
        _has_fields(header, history=dict, link=(str, type(None)), named=bool, features=list),
        "its header lacks a field",
    )
    sizes = [*map(header.get, _SIZES), *header["history"].values()]
    _require(all(type(size) is int and size >= 0 for size in sizes), "a size is not a whole number")
    _require(all(header["history"].values()), "a loss curve is empty")
    _require(1 <= header["outputs"] <= MAX_OUTPUTS, "the number of outputs is out of range")
    _require(1 <= header["depth"] <= MAX_DEPTH, "the depth is out of range")
    _require(
        header["link"] is None or link_function(header["link"], header["outputs"]), "its link is unknown"
    )
    _require(header.get("absent") in (None, *get_args(Absent)), "what absent cells mean is unknown")
    for feature in header["features"]:
        _require(
            _has_fields(feature, name=str, kind=str, categories=list)
            and feature["kind"] in get_args(Kind)
            and all(isinstance(category, str) for category in feature["categories"])
            and len(set(feature["categories"])) == len(feature["categories"])
            and (feature["kind"] == "category") == bool(feature["categories"])
            and (
                feature.get("ordered", False) is False
                or (feature["ordered"] is True and feature["categories"])
            ),
            "a feature is malformed",
        )
    names = [feature["name"] for feature in header["features"]]
    _require(0 < len(set(names)) == len(names), "its features are absent or share a name")


def _check_binning(binning: Binning, features: tuple[Feature, ...]) -> None:
    """The kernels index with these arrays, and check no bounds."""
    feature, edges, offsets, lookup = binning
    _require(((feature >= 0) & (feature < len(features))).all(), "a column's feature does not exist")
    ordered = offsets[0] == 0 and offsets[-1] == len(lookup) and (offsets[:-1] <= offsets[1:]).all()
    _require(ordered, "the offsets of its lookup tables are out of order")
    categories, entries = np.array([len(f.categories) for f in features])[feature], np.diff(offsets)
    matches = (entries <= categories) & ((entries > 0) == (categories > 0))
    _require(matches.all(), "a lookup table does not match its feature")
    rising = np.isnan(edges[:, 1:]) | (edges[:, :-1] <= edges[:, 1:])
    _require(rising.all() and np.isnan(edges[:, -1]).all(), "bin edges are out of order")


def _spread(packed: Trees, columns: int) -> Trees:
    """Put the stored nodes, which are only those that exist, at their numbers."""
    column, live = packed.column, live_nodes(packed)
    _require(((column >= NO_SPLIT) & (column < columns)).all(), "a split's column does not exist")
    _require(live.sum() == len(packed.value), "its trees do not have the number of nodes that it gives")
    rooted = (column[:, 0] == NO_SPLIT).all() and (live <= live[:, parents(live.shape[1])]).all()
    _require(rooted, "a node has no parent")
    _require((packed.rows >= 0).all(), "a leaf has negative weight")
    spread = [np.zeros((*live.shape, *array.shape[1:]), array.dtype) for array in packed[1:]]
    for target, source in zip(spread, packed[1:], strict=True):
        target[live] = source
    return Trees(column, *spread)
