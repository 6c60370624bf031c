"""Where a fit runs: one device, several, or the devices of several processes."""

import contextlib
import dataclasses
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from taylorjax.inputs.devices import read_devices

AXIS = "rows"


@dataclasses.dataclass(frozen=True)
class Cluster:
    devices: tuple[jax.Device, ...]

    @property
    def processes(self) -> int:
        return len({device.process_index for device in self.devices})

    @property
    def rank(self) -> int:
        return jax.process_index() if self.processes > 1 else 0

    @property
    def local_devices(self) -> int:
        return len(self.devices) // self.processes

    @property
    def mesh(self) -> Mesh | None:
        return Mesh(np.array(self.devices), (AXIS,)) if len(self.devices) > 1 else None

    def exchange[T](self, item: T) -> list[T]:
        """Every process's item, in the order of the processes. All of them must call this together."""
        if self.processes == 1:
            return [item]
        mine = np.frombuffer(pickle.dumps(item), np.uint8)
        longest = int(multihost_utils.process_allgather(np.int32(len(mine))).max())
        # Rounding the size up keeps the number of compiled gathers small.
        padded = np.pad(mine, (0, (1 << max(longest.bit_length(), 10)) - len(mine)))
        return [pickle.loads(theirs.tobytes()) for theirs in multihost_utils.process_allgather(padded)]

    def gather(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Each array with the other processes' rows."""
        return [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*self.exchange(arrays), strict=True)]

    def total(self, value: Any) -> Any:
        return sum(self.exchange(value))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every process if the block, which must not communicate, raises on any."""
        try:
            yield
        except Exception as error:
            self.exchange(f"{type(error).__name__}: {error}")
            raise
        for rank, message in enumerate(self.exchange(None)):
            if message is not None:
                raise ValueError(f"process {rank} could not start the fit. {message}")

    def by_rows(self, array: Array | np.ndarray, axis: int = 0) -> Array:
        """This process's rows on its devices, as its part of one array."""
        if self.mesh is None:
            return jax.device_put(array, self.devices[0])
        sharding = NamedSharding(self.mesh, row_spec(axis))
        if self.processes == 1:
            return jax.device_put(array, sharding)
        return jax.make_array_from_process_local_data(sharding, np.asarray(array))

    def everywhere(self, tree: Any) -> Any:
        """Small arrays that every process holds alike, on every device."""
        if self.mesh is None:
            return jax.device_put(tree, self.devices[0])
        sharding = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x), np.shape(x)), tree
        )


def row_spec(axis: int) -> PartitionSpec:
    return PartitionSpec(*[None] * axis, AXIS)


def local_rows(array: Array) -> np.ndarray:
    """This process's part of an array that is split along its last axis."""
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[-1].start or 0)
    return np.concatenate([shard.data for shard in shards], axis=-1)


def choose_cluster(devices: int | Sequence[jax.Device] | None) -> Cluster:
    if devices is None and jax.process_count() == 1:
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        return Cluster((default if isinstance(default, jax.Device) else jax.devices(default)[0],))
    devices = jax.devices() if devices is None else read_devices(devices, jax.devices())
    if len(set(devices)) < len(devices):
        raise ValueError(f"devices must be distinct, not {devices!r}")
    counts = np.bincount([device.process_index for device in devices], minlength=jax.process_count())
    if counts[jax.process_index()] != len(devices) and len(set(counts)) > 1:
        raise ValueError("devices must be this process's own, or the same number from every process")
    return Cluster(tuple(sorted(devices, key=lambda device: device.process_index)))
