"""The one FFI target, and the kernels behind it.

A call carries its kernel as two attributes: the compressed IR, and a hash of that. So an executable
that was saved in another process can bring its own code. The target is native: it finds the hash in
a table and jumps to that kernel's handler. Only for a hash that is missing, as XLA compiles or
loads an executable, does it call into Python to compile the IR.

Every step here leaves a state from which the next attempt succeeds, wherever an interrupt lands.
"""

from __future__ import annotations

import base64
import ctypes
import functools
import hashlib
import threading
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from pallas_reduce._src.backends.llvm.emitter.vectors import (
    BYTE,
    INDEX,
    POINTER,
    WORD,
    Builder,
    Value,
)
from pallas_reduce._src.backends.llvm.kernel import CpuKernel
from pallas_reduce._src.backends.llvm.runtime import compiler, handler, layout

# Saved executables name this target and hold its attributes, so neither may change its meaning.
TARGET = "pallas_reduce_kernel"
# The positions of the two attributes, which XLA sorts by name.
_CODE = 0
_KEY = 1
_HANDLER = ir.FunctionType(POINTER, [POINTER])


class _Entry(ctypes.Structure):
    _fields_ = (("key", ctypes.c_int64), ("handler", ctypes.c_void_p), ("next", ctypes.c_void_p))


# A hash table that native code reads with no lock. It only grows, and a new entry is complete
# before one store of a pointer makes it visible. That store releases, and a reader's load acquires,
# since Arm would otherwise let a reader see the pointer before the entry.
_BUCKETS = (ctypes.c_void_p * 1024)()
_entries: dict[int, _Entry] = {}
_LOCK = threading.RLock()
# Code is never freed. Even if no two kernels' mappings could join, this many would leave Linux some
# to spare, and running out of them ends the process.
MOST_KERNELS = 50_000

_NOT_LOADED = "pallas_reduce has not loaded this call's kernel."


def _key_of(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "big") >> 1


def address_of(key: int) -> int | None:
    """The handler of a kernel that has been loaded."""
    link = _BUCKETS[key % len(_BUCKETS)]
    while link:
        entry = _Entry.from_address(link)
        if entry.key == key:
            return entry.handler
        link = entry.next
    return None


@functools.cache
def _releasing_store() -> Callable[[int, int], None]:
    """A native function of an address and a word to store there. Python has no such store."""
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [INDEX.as_pointer(), INDEX]), handler.NAME
    )
    b = Builder(function)
    address, word = function.args
    b.store_atomic(word, address, "release", align=8)
    b.ret_void()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(compiler.load(str(module)))


def _load(key: int, text: bytes) -> None:
    with _LOCK:
        if address_of(key) is not None:
            return
        if len(_entries) >= MOST_KERNELS:
            raise RuntimeError(
                f"pallas_reduce: this process has compiled {MOST_KERNELS:,} CPU kernels, which is"
                " the most that it can keep. Each row length, dtype and function has its own. Pad"
                " rows to fewer lengths, pass changing numbers as arrays, or make further calls"
                " under pr.use_backend('xla')."
            )
        bucket = key % len(_BUCKETS)
        _entries[key] = _Entry(key, compiler.load(text.decode()), _BUCKETS[bucket])
        head = ctypes.addressof(_BUCKETS) + bucket * ctypes.sizeof(ctypes.c_void_p)
        _releasing_store()(head, ctypes.addressof(_entries[key]))


def attributes_of(kernel: CpuKernel) -> dict[str, str | np.int64]:
    """What a call of the target needs to run this kernel. They depend on its code alone."""
    text = str(compiler.build(kernel)).encode()
    key = _key_of(text)
    _load(key, text)
    return {"code": base64.b64encode(zlib.compress(text)).decode(), "key": np.int64(key)}


def _load_from_call(frame: Any) -> None:
    attributes = (ctypes.c_void_p * 2).from_address(frame.attrs.attrs)
    key = ctypes.c_int64.from_address(layout.Scalar.from_address(attributes[_KEY]).value).value
    code = layout.ByteSpan.from_address(attributes[_CODE])
    text = zlib.decompress(base64.b64decode(ctypes.string_at(code.ptr, code.len)))
    if _key_of(text) != key:
        raise ValueError("its code does not match its hash")
    _load(key, text)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
def _on_missing_kernel(frame_address: int, error_address: int) -> None:
    """Leaves an error for XLA at `error_address`, since ctypes would drop an exception."""
    frame = layout.CallFrame.from_address(frame_address)
    try:
        _load_from_call(frame)
    except BaseException as error:
        message = f"pallas_reduce cannot load a kernel of this executable: {error!r}"
        text = ctypes.create_string_buffer(message.encode())
        arguments = layout.ARGUMENTS["Error_Create"](
            message=ctypes.addressof(text), errc=layout.INTERNAL_ERROR
        )
        arguments.struct_size = ctypes.sizeof(arguments)
        signature = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
        create = signature(layout.Api.from_address(frame.api).XLA_FFI_Error_Create)
        ctypes.c_void_p.from_address(error_address).value = create(ctypes.addressof(arguments))


def _key_of_call(b: Builder, frame: Value) -> Value:
    """Returns an error from the function unless the call has our two attributes."""

    def field(member: Any) -> int:
        return layout.CallFrame.attrs.offset + member.offset

    count = b.load(b.at(frame, field(layout.Attrs.size)), typ=INDEX)
    with b.if_then(b.icmp_signed("!=", count, INDEX(2))):
        handler.fail(b, frame, _NOT_LOADED)
    kinds = handler.pointer(b, frame, field(layout.Attrs.types))
    for position, kind in ((_CODE, layout.STRING_ATTRIBUTE), (_KEY, layout.SCALAR_ATTRIBUTE)):
        with b.if_then(b.icmp_signed("!=", b.load(b.at(kinds, position, 4), typ=WORD), WORD(kind))):
            handler.fail(b, frame, _NOT_LOADED)
    scalar = handler.pointer(b, handler.pointer(b, frame, field(layout.Attrs.attrs)), 8 * _KEY)
    return b.load(handler.pointer(b, scalar, layout.Scalar.value.offset), typ=INDEX)


def _look_up(b: Builder, key: Value) -> Value:
    """Like `address_of`, in native code."""
    buckets = b.inttoptr(INDEX(ctypes.addressof(_BUCKETS)), POINTER)
    link = b.reserve(POINTER)
    found = b.reserve(POINTER)
    head = b.at(buckets, b.urem(key, INDEX(len(_BUCKETS))), 8)
    b.store(b.load_atomic(head, "acquire", align=8, typ=POINTER), link)
    b.store(handler.NULL, found)
    search = b.append_basic_block()
    b.branch(search)
    b.position_at_end(search)
    entry = b.load(link, typ=POINTER)
    with b.if_then(b.icmp_unsigned("!=", entry, handler.NULL)):
        with b.if_then(b.icmp_signed("!=", b.load(entry, typ=INDEX), key)):
            b.store(handler.pointer(b, entry, _Entry.next.offset), link)
            b.branch(search)
        b.store(handler.pointer(b, entry, _Entry.handler.offset), found)
    return b.load(found, typ=POINTER)


def _call(b: Builder, address: Value, signature: ir.FunctionType, args: list[Value]) -> Value:
    number = address if address.type == INDEX else b.ptrtoint(address, INDEX)
    return b.call(b.inttoptr(number, signature.as_pointer()), args)


def _dispatcher() -> str:
    """The target's handler, for both the instantiate and the execute stage."""
    module = ir.Module()
    function = ir.Function(module, _HANDLER, handler.NAME)
    b = Builder(function)
    (frame,) = function.args
    handler.answer_handshake(b, frame)
    key = _key_of_call(b, frame)
    stage = b.load(b.at(frame, layout.CallFrame.stage.offset), typ=WORD)
    is_instantiating = b.icmp_signed("==", stage, WORD(layout.INSTANTIATE_STAGE))

    with b.if_then(b.and_(is_instantiating, b.icmp_unsigned("==", _look_up(b, key), handler.NULL))):
        slot = b.reserve(BYTE, 8)
        b.store(handler.NULL, slot)
        python = INDEX(ctypes.cast(_on_missing_kernel, ctypes.c_void_p).value)
        _call(b, python, ir.FunctionType(ir.VoidType(), [POINTER, POINTER]), [frame, slot])
        error = b.load(slot, typ=POINTER)
        with b.if_then(b.icmp_unsigned("!=", error, handler.NULL)):
            b.ret(error)

    kernel = _look_up(b, key)
    with b.if_then(b.icmp_unsigned("==", kernel, handler.NULL)):
        handler.fail(b, frame, _NOT_LOADED)
    with b.if_then(is_instantiating):
        b.ret(handler.NULL)
    b.ret(_call(b, kernel, _HANDLER, [frame]))
    return str(module)


@functools.cache
def _dispatcher_address() -> int:
    return compiler.load(_dispatcher())


def register() -> None:
    """Raises if this process cannot run generated code. XLA accepts the same handler twice."""
    compiler.check_host()
    # Until the device has started, XLA only queues registrations, and a refusal then stops it.
    jax.devices("cpu")
    with _LOCK:
        entry = jax.ffi.pycapsule(ctypes.c_void_p(_dispatcher_address()))
        jax.ffi.register_ffi_target(
            TARGET, {"instantiate": entry, "execute": entry}, platform="cpu"
        )
