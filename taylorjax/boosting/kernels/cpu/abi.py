"""The few places in the structs of XLA's C API that the handler reads, and a check of them against jaxlib."""

import functools
import re
from pathlib import Path

import jax

# Positions, in 64-bit words.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_INPUTS, FRAME_OUTPUTS = 1, 2, 3, 9, 14
BUFFER_DATA, BUFFER_SHAPE = 3, 5
API_NEW_ERROR, API_SCHEDULE = 6, 17
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_VERSION = 1, 3, 3
METADATA_QUERY, INTERNAL_ERROR = 1, 13
API_MAJOR, API_MINOR = 0, 1

_POSITIONS = {
    "CallFrame.extension_start": FRAME_EXTENSION,
    "CallFrame.api": FRAME_API,
    "CallFrame.ctx": FRAME_CONTEXT,
    "CallFrame.args Args.args": FRAME_INPUTS,
    "CallFrame.rets Rets.rets": FRAME_OUTPUTS,
    "Buffer.data": BUFFER_DATA,
    "Buffer.dims": BUFFER_SHAPE,
    "Api.XLA_FFI_Error_Create": API_NEW_ERROR,
    "Api.XLA_FFI_ThreadPool_Schedule": API_SCHEDULE,
    "Metadata_Extension.metadata": EXTENSION_METADATA,
    "Metadata.api_version Api_Version.major_version": METADATA_VERSION,
    # The handler writes these two structs whole.
    "ThreadPool_Schedule_Args.ctx": 2,
    "ThreadPool_Schedule_Args.task": 3,
    "ThreadPool_Schedule_Args.data": 4,
    "Error_Create_Args.message": 2,
    "Error_Create_Args.errc": 3,
}


@functools.cache
def matches_jaxlib() -> bool:
    """Whether the installed header has the layout and major version above. If not, the handler must never run."""
    try:
        header = re.sub(r"//.*", "", (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text("utf-8"))
        structs = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\n\}", header, re.DOTALL))
        return f"#define XLA_FFI_API_MAJOR {API_MAJOR}\n" in header and all(
            sum(_offsets(structs, struct)[0][field] for struct, field in re.findall(r"(\w+)\.(\w+)", path))
            == 8 * word
            for path, word in _POSITIONS.items()
        )
    except (OSError, LookupError):
        return False


def _offsets(structs: dict[str, str], name: str) -> tuple[dict[str, int], int]:
    """Each field's byte offset, and the struct's size."""
    found, offset = {}, 0
    for field in filter(str.strip, structs[name].split(";")):
        *_, kind, label = re.findall(r"\w+", field)
        if "*" in field or kind in ("size_t", "int64_t", "_XLA_FFI_API_STRUCT_FIELD"):
            size = 8
        else:
            size = _offsets(structs, inner)[1] if (inner := kind.removeprefix("XLA_FFI_")) in structs else 4
        found[label] = offset = -(-offset // min(size, 8)) * min(size, 8)
        offset += size
    return found, -(-offset // 8) * 8
