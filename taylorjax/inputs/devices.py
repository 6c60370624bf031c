"""The devices and cores that work may use."""

import numbers
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh


def read_devices(devices: Any, available: Sequence[jax.Device]) -> list[jax.Device]:
    """A list of devices from a count of the `available` ones, a device, several, or a mesh."""
    if isinstance(devices, numbers.Integral) and not isinstance(devices, bool):
        if not 1 <= int(devices) <= len(available):
            raise ValueError(f"devices={devices}, but JAX has {len(available)}")
        return list(available[: int(devices)])
    devices = devices.devices.flat if isinstance(devices, Mesh) else devices
    chosen = list(np.ravel(np.array(list(devices) if np.iterable(devices) else devices, object)))
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices must be a count, or JAX devices such as jax.devices(), not {devices!r}")
    return chosen


def core_count() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
