"""Fill NumPy's new arrays, through its allocator interface (NEP 49).

NumPy keeps small blocks in a cache of its own, out of reach of the C library's fill.
"""

import ctypes
import functools
import opcode
import sys
import threading
from typing import Any

from pytest_gpudet._libraries.adapter import Byte
from pytest_gpudet._patching import malloc as glibc
from pytest_gpudet._patching.attributes import Undo, together

# Slots in NumPy's C API table, which are part of its ABI.
_SET_HANDLER, _GET_HANDLER = 304, 305
_CAPSULE_NAME = b"mem_handler"
_LARGE = 2**22  # bytes, from which NumPy asks for huge pages
_RESUME_AFTER_AWAIT = 3  # with this argument, the instruction handles no signal
_Malloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_MallocWithGil = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("malloc", ctypes.c_void_p),
        ("calloc", ctypes.c_void_p),
        ("realloc", ctypes.c_void_p),
        ("free", ctypes.c_void_p),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)

_bytes: list[Byte] = []  # the last is in force
_unfilled: dict[object, object] = {}  # for each of our allocators, the one that it was made from


def fill_new_arrays(byte: Byte) -> Undo:
    get_handler, set_handler = _api()
    previous = get_handler()
    set_handler(_filling(previous))
    _bytes.append(byte)
    return together(lambda: set_handler(previous), _bytes.pop)


def pause() -> Undo | None:
    """Stop filling this thread's arrays until undone, since that takes longer than a small op."""
    get_handler, set_handler = _api()
    if (previous := _unfilled.get(ours := get_handler())) is None:
        return None
    set_handler(previous)
    return functools.partial(set_handler, ours)


@functools.cache
def _api() -> tuple[Any, Any]:
    module = sys.modules.get("numpy._core._multiarray_umath")
    capsule = (module or sys.modules["numpy.core._multiarray_umath"])._ARRAY_API
    table = ctypes.cast(_capsule_pointer(capsule, None), ctypes.POINTER(ctypes.c_void_p))
    return (
        ctypes.PYFUNCTYPE(ctypes.py_object)(table[_GET_HANDLER]),
        ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[_SET_HANDLER]),
    )


@functools.cache
def _filling(previous: object) -> object:
    """Return an allocator that is like `previous`, but fills what its malloc gives."""
    original = _Handler.from_address(_capsule_pointer(previous, _CAPSULE_NAME))
    handler = _Handler.from_buffer_copy(original)
    allocate = _MallocWithGil(handler.malloc)

    def allocate_large(context: int | None, size: int) -> Any:
        """glibc's own fill would touch the block before NumPy asks for huge pages, and be slow."""
        try:
            glibc.pause()
            return allocate(context, size)
        finally:
            glibc.resume()

    def malloc(context: int | None, size: int) -> Any:
        """It must not raise: NumPy would take whatever is on the stack for the address."""
        try:
            address = None
            if address := (allocate if size < _LARGE else allocate_large)(context, size):
                _fill(address, size)
        except (RecursionError, ctypes.ArgumentError):  # ctypes wraps the first in the second
            return None
        except BaseException as error:  # from the handler of a signal, such as Ctrl-C or a timeout
            address = address or allocate(context, size)
            # After a plain call, Python would raise it again here and not in our caller.
            [_] = map(_raise_in_thread, [threading.get_ident()], [type(error)])
        return address

    callback = _Malloc(_without_signals_at_entry(malloc))
    handler.malloc = ctypes.cast(callback, ctypes.c_void_p)
    # Arrays point to their handler, and some are freed only as the interpreter exits.
    _keep_forever((handler, callback, previous, _CAPSULE_NAME))
    ours = _new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None)
    _unfilled[ours] = previous
    return ours


def _fill(address: int, size: int) -> None:
    for byte in _bytes[-1:]:
        ctypes.memset(address, byte() if callable(byte) else byte, size)


def _without_signals_at_entry(function: Any) -> Any:
    """Keep Python from handling signals as a function starts, where no `try` can cover it."""
    code = bytearray(function.__code__.co_code)
    code[2 * code[::2].index(opcode.opmap["RESUME"]) + 1] = _RESUME_AFTER_AWAIT
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function
