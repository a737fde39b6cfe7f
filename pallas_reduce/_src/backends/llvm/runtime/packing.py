"""Keeping the code of many kernels in few memory mappings.

Linux gives a process 65,530 mappings, and joins neighbours only if their permissions are equal.
LLVM puts each kernel's constants on read-only pages between the pages of code, which costs two
mappings a kernel. Constants that count as code share its pages, and all of those can join.
"""

from __future__ import annotations

import struct

# A 64-bit, little-endian ELF file starts with these bytes.
_MAGIC = b"\x7fELF\x02\x01"
# From the file's header: where the section headers start, the size of one, and their number.
_SECTIONS = struct.Struct("<40xQ10xHH")
_FLAGS = struct.Struct("<Q")
_FLAGS_OFFSET = 8  # Within a section header.
_WRITABLE, _LOADED, _EXECUTABLE = 1, 2, 4


def with_constants_as_code(object_file: bytes) -> bytes:
    """Marks the read-only sections of an ELF object as code. Other formats stay as they are."""
    if not object_file.startswith(_MAGIC):
        return object_file
    changed = bytearray(object_file)
    start, size, count = _SECTIONS.unpack_from(changed)
    for at in range(start + _FLAGS_OFFSET, start + count * size, size):
        (flags,) = _FLAGS.unpack_from(changed, at)
        if flags & _LOADED and not flags & _WRITABLE:
            _FLAGS.pack_into(changed, at, flags | _EXECUTABLE)
    return bytes(changed)
