"""The structures of XLA's typed FFI that the handler touches, from `xla/ffi/api/c_api.h`.

A test holds these against the header that jaxlib ships.
"""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

# The oldest version that every supported jaxlib accepts.
VERSION = (0, 3)
METADATA_EXTENSION = 1
INSTANTIATE_STAGE = 0
SCALAR_ATTRIBUTE = 3
STRING_ATTRIBUTE = 4
INTERNAL_ERROR = 13
STRUCTURES: dict[str, Any] = {}


def _structure(name: str, **fields: Any) -> Any:
    STRUCTURES[name] = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTURES[name]


def _extensible(name: str, **fields: Any) -> Any:
    return _structure(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


Version = _extensible("Api_Version", major_version=c_int, minor_version=c_int)
Extension = _structure("InternalExtension", struct_size=c_size_t, type=c_int, next=c_void_p)
MetadataExtension = _structure("Metadata_Extension", extension_base=Extension, metadata=c_void_p)
Metadata = _structure("Metadata", struct_size=c_size_t, api_version=Version, traits=c_uint32)
Buffer = _extensible("Buffer", dtype=c_int, data=c_void_p)
ByteSpan = _structure("ByteSpan", ptr=c_void_p, len=c_size_t)
Scalar = _structure("Scalar", dtype=c_int, value=c_void_p)
Args = _extensible("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _extensible("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _extensible(
    "CallFrame",
    api=c_void_p,
    ctx=c_void_p,
    stage=c_int,
    args=Args,
    rets=Rets,
    attrs=Attrs,
    future=c_void_p,
)
_FUNCTIONS = """Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get
Type_Register InvokeContext_Get State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free
ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable""".split()
Api = _extensible(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    **{f"XLA_FFI_{name}": c_void_p for name in _FUNCTIONS},
)
# The arguments of the functions that the handler calls.
ARGUMENTS = {
    name: _extensible(f"{name}_Args", **dict.fromkeys(fields.split(), c_void_p))
    for name, fields in {
        "Error_Destroy": "error",
        "ThreadPool_Schedule": "ctx task data",
        "Future_Create": "future",
        "Future_SetAvailable": "future",
    }.items()
}
ARGUMENTS["Error_Create"] = _extensible("Error_Create_Args", message=c_void_p, errc=c_int)
