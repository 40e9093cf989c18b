"""Put our functions in the place of those through which CuPy calls CUDA.

CuPy links the CUDA runtime statically, so there is no library to replace. But its Cython modules
call each other through the pointers in `__pyx_capi__`, which they copy as they are imported.
Each pointer is redirected to a generated C function that calls Python.
"""

import ctypes
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .build import build
from .errors import Unsupported
from .machine import machine

_NEED_NO_GPU = {"check_status", "get_build_version", "runtimeGetVersion", "_getCUDAMajorVersion"}
_PRELUDE = """
#include <stddef.h>
#include <stdint.h>
extern "C" {
void* PyObject_CallFunction(void*, const char*, ...);
double PyFloat_AsDouble(void*);
long long PyLong_AsLongLong(void*);
void Py_DecRef(void*);
}
template <class T, class Convert>
static T unbox(void* object, Convert convert, T on_error) {
  const T value = object ? convert(object) : on_error;
  Py_DecRef(object);
  return value;
}
"""
# For each return type: how to read the Python result, and what tells Cython of an exception.
_RESULTS = {
    "void*": "{}",
    "float": "unbox<float>({}, PyFloat_AsDouble, 0)",
    "int": "unbox<int>({}, PyLong_AsLongLong, -1)",
    "unsigned int": "unbox<unsigned>({}, PyLong_AsLongLong, 0)",
    "size_t": "unbox<size_t>({}, PyLong_AsLongLong, -1)",
    "intptr_t": "unbox<intptr_t>({}, PyLong_AsLongLong, 0)",
    "uintmax_t": "unbox<uintmax_t>({}, PyLong_AsLongLong, 0)",
}
_SPECIAL_RESULTS = {"funcGetAttribute": "unbox<int>({}, PyLong_AsLongLong, -2)"}


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *parameters)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p)
_set_pointer = _python_api("PyCapsule_SetPointer", ctypes.c_int, ctypes.c_void_p)
_keep_forever = _python_api("Py_IncRef", None)


class _Signature(NamedTuple):
    result: str
    parameters: list[str]


def redirect(module: ModuleType, ours: ModuleType) -> None:
    """The functions that `ours` lacks are refused by name."""
    capsules = module.__pyx_capi__
    signatures = {
        name: signature
        for name, capsule in capsules.items()
        if name not in _NEED_NO_GPU and (signature := _signature(_capsule_name(capsule).decode()))
    }
    source = _PRELUDE + "".join(_trampoline(*each) for each in signatures.items())
    library = ctypes.CDLL(str(build(source, "bridge.so")))
    for name in signatures:
        function = exclusive(getattr(ours, name, refusal(f"the CUDA call {name}")))
        _keep_forever(function)
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = id(function)
        _set_pointer(capsules[name], getattr(library, f"call_{name}"))
        if hasattr(module, name):
            setattr(module, name, function)


def refusal(what: str) -> Callable[..., Any]:
    def refuse(*arguments: object, **options: object) -> None:
        raise Unsupported(what)

    return refuse


def exclusive(function: Callable[..., Any]) -> Callable[..., Any]:
    """One thread at a time uses the machine."""
    lock, exiting = machine.lock, sys.is_finalizing

    def call(*arguments: object, **options: object) -> Any:
        if exiting():  # CuPy frees its objects after our modules have been emptied
            return 0
        with lock:
            return function(*arguments, **options)

    return call


def _signature(declaration: str) -> _Signature | None:
    """None for a variable, and for the functions that only fill in a struct."""
    match = re.fullmatch(r"(.*?) ?\((.*)\)", declaration)
    if not match or (result := _c_type(match[1])) not in _RESULTS:
        return None
    # Cython's own trailing parameters are left unread.
    given = [each for each in match[2].split(", ") if not re.search("void$|skip_|optional_", each)]
    parameters = [each if each in _RESULTS else "int" for each in map(_c_type, given)]  # or enum
    return _Signature(result, parameters)


def _c_type(name: str) -> str:
    return "void*" if "*" in name else name


def _trampoline(name: str, signature: _Signature) -> str:
    types = signature.parameters
    formats = "".join("O" if each == "void*" else "L" for each in types)
    arguments = "".join(
        f", a{n}" if each == "void*" else f", (long long)a{n}" for n, each in enumerate(types)
    )
    unread = ""
    if name == "streamBeginCapture":  # its mode comes in Cython's struct of optional arguments
        unread, formats = ", int, const int* given", f"{formats}i"
        arguments += ", given && given[0] ? given[1] : 0"
    call = f'PyObject_CallFunction(target_{name}, "({formats})"{arguments})'
    parameters = ", ".join(f"{each} a{n}" for n, each in enumerate(types))
    result = _SPECIAL_RESULTS.get(name, _RESULTS[signature.result]).format(call)
    return (
        f"void* target_{name};\n"
        f'extern "C" {signature.result} call_{name}({parameters}{unread}) {{\n'
        f"  return {result};\n}}\n"
    )
