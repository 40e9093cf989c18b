"""Have Linux pause a process tree before each system call that changes a path, and report it.

A seccomp filter covers native code, threads and children alike, and needs no privileges.
"""

import contextlib
import ctypes
import errno
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["write", "create", "remove", "move", "link", "attributes", "unknown"]


class Change(NamedTuple):
    """What a system call is about to attempt."""

    kind: Kind
    paths: tuple[str, ...] = ()  # absolute and resolved; a source comes before its target
    flags: int = 0  # of `open`, or of `renameat2`


class _Call(NamedTuple):
    numbers: tuple[int, int | None]  # on x86-64 and on ARM64
    kind: Kind
    paths: tuple[tuple[int | None, int | None], ...]  # the arguments with a descriptor and a path
    follows: bool = False  # whether a symbolic link at the first path is followed
    flags: int | None = None  # the argument with the flags
    toggle: int = 0  # the flag that inverts `follows`


_PATH, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_TWO_PATHS, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
_NOFOLLOW, _AT_NOFOLLOW, _AT_FOLLOW = getattr(os, "O_NOFOLLOW", 0), 0x100, 0x400
_CALLS = {
    "openat": _Call((257, 56), "write", _AT, True, 2, _NOFOLLOW),
    "open": _Call((2, None), "write", _PATH, True, 1, _NOFOLLOW),
    "openat2": _Call((437, 437), "write", _AT, True, 2, _NOFOLLOW),
    "creat": _Call((85, None), "write", _PATH, True),
    "truncate": _Call((76, 45), "write", _PATH, True),
    "mkdir": _Call((83, None), "create", _PATH),
    "mkdirat": _Call((258, 34), "create", _AT),
    "mknod": _Call((133, None), "create", _PATH),
    "mknodat": _Call((259, 33), "create", _AT),
    "symlink": _Call((88, None), "create", ((None, 1),)),
    "symlinkat": _Call((266, 36), "create", ((1, 2),)),
    "bind": _Call((49, 200), "create", ((None, 1),)),
    "unlink": _Call((87, None), "remove", _PATH),
    "unlinkat": _Call((263, 35), "remove", _AT),
    "rmdir": _Call((84, None), "remove", _PATH),
    "rename": _Call((82, None), "move", _TWO_PATHS),
    "renameat": _Call((264, 38), "move", _TWO_AT),
    "renameat2": _Call((316, 276), "move", _TWO_AT, False, 4),
    "link": _Call((86, None), "link", _TWO_PATHS),
    "linkat": _Call((265, 37), "link", _TWO_AT, False, 4, _AT_FOLLOW),
    "chmod": _Call((90, None), "attributes", _PATH, True),
    "fchmod": _Call((91, 52), "attributes", _DESCRIPTOR, True),
    "fchmodat": _Call((268, 53), "attributes", _AT, True),
    "fchmodat2": _Call((452, 452), "attributes", _AT, True, 3, _AT_NOFOLLOW),
    "chown": _Call((92, None), "attributes", _PATH, True),
    "lchown": _Call((94, None), "attributes", _PATH),
    "fchown": _Call((93, 55), "attributes", _DESCRIPTOR, True),
    "fchownat": _Call((260, 54), "attributes", _AT, True, 4, _AT_NOFOLLOW),
    "utime": _Call((132, None), "attributes", _PATH, True),
    "utimes": _Call((235, None), "attributes", _PATH, True),
    "futimesat": _Call((261, None), "attributes", _AT, True),
    "utimensat": _Call((280, 88), "attributes", _AT, True, 3, _AT_NOFOLLOW),
    "setxattr": _Call((188, 5), "attributes", _PATH, True),
    "lsetxattr": _Call((189, 6), "attributes", _PATH),
    "fsetxattr": _Call((190, 7), "attributes", _DESCRIPTOR, True),
    "removexattr": _Call((197, 14), "attributes", _PATH, True),
    "lremovexattr": _Call((198, 15), "attributes", _PATH),
    "fremovexattr": _Call((199, 16), "attributes", _DESCRIPTOR, True),
}
# For each processor: its column above, its AUDIT_ARCH, and the number of `seccomp` itself.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_COLUMN, _ARCH, _SECCOMP = _MACHINES.get(os.uname().machine if os.name == "posix" else "", (0,) * 3)
_NAMES = {call.numbers[_COLUMN]: name for name, call in _CALLS.items()}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_IO_URING_SETUP, _AT_FDCWD, _AF_UNIX = 425, -100, 1
_OWN_DESCRIPTORS = {"/dev/stdout": "fd/1", "/dev/stderr": "fd/2", "/dev/fd": "fd", "/proc/self": ""}


def _filter() -> bytes:
    """Return the BPF program. It lets reads through, so that they cost nothing."""
    load, if_equal, if_any, give = 0x20, 0x15, 0x45, 0x06
    allow, notify = (give, 0, 0, 0x7FFF0000), (give, 0, 0, 0x7FC00000)
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, _ARCH), notify, (load, 0, 0, 0)]
    # io_uring opens files with no system call. Its users fall back, as they must under Docker.
    steps += [(if_equal, 0, 1, _IO_URING_SETUP), (give, 0, 0, 0x50000 | errno.ENOSYS)]
    for name, call in _CALLS.items():
        body = [notify]
        if name in ("open", "openat") and call.flags:
            body = [(load, 0, 0, 16 + 8 * call.flags), (if_any, 0, 1, _WRITING), notify, allow]
        if (number := call.numbers[_COLUMN]) is not None:
            steps += [(if_equal, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, allow])


def install() -> int:
    """Filter this process and all that it starts, and return the descriptor for `answer`.

    Raises `OSError` where that cannot be done. The process must have only one thread.
    """
    if sys.platform != "linux" or not _SECCOMP or sys.maxsize < 2**32:
        raise OSError(errno.ENOSYS, "it needs Linux on x86-64 or ARM64")
    if [*map(int, re.findall(r"\d+", os.uname().release)[:2])] < [5, 5]:
        raise OSError(errno.ENOSYS, "it needs Linux 5.5 or later")
    libc, code = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(_filter())
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    libc.prctl(38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS, so that no privilege is needed
    # NEW_LISTENER and SPEC_ALLOW. From Linux 5.19, WAIT_KILLABLE_RECV keeps signals from a call.
    for flags in (8 | 4 | 32, 8 | 4):
        if (listener := int(libc.syscall(_SECCOMP, 1, flags, program))) >= 0:
            libc.ioctl(listener, 0x40082104, 1)  # from Linux 6.6, wake us on the same core
            return listener
    raise OSError(ctypes.get_errno(), f"seccomp was refused: {os.strerror(ctypes.get_errno())}")


def receive(listener: int) -> bytes | None:
    """Wait for a paused call, and return the kernel's notice of it."""
    import fcntl

    with contextlib.suppress(FileNotFoundError, InterruptedError):  # it was killed or interrupted
        fcntl.ioctl(listener, 0xC0502100, notice := bytearray(80))
        return bytes(notice)
    return None


def change_of(notice: bytes) -> Change | None:
    """Return what a paused call would do now, or None if it can change nothing."""
    _, thread, _, number, arch, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
    try:
        return _read(_NAMES[number], thread, arguments) if arch == _ARCH else Change("unknown")
    except PermissionError:
        return Change("unknown")
    except (OSError, OverflowError):  # the call has a bad address or descriptor, and will fail
        return None


def answer(listener: int, allows: Callable[[Change], bool], notice: bytes | None = None) -> None:
    """Let a paused call continue if `allows` says so, or else fail it with EPERM.

    Without a `notice`, this waits for the next call.
    """
    import fcntl

    if (notice := notice or receive(listener)) is None:
        return
    with contextlib.suppress(FileNotFoundError, InterruptedError):
        change, [key] = change_of(notice), struct.unpack_from("Q", notice)
        reply = (0, 1) if change is None or allows(change) else (-errno.EPERM, 0)
        fcntl.ioctl(listener, 0xC0182101, struct.pack("QqiI", key, 0, *reply))


def _read(name: str, thread: int, arguments: list[int]) -> Change | None:
    call, process = _CALLS[name], f"/proc/{thread}"
    flags = os.O_WRONLY | os.O_CREAT if name == "creat" else 0
    flags = flags if call.flags is None else arguments[call.flags]
    with open(f"{process}/mem", "rb", buffering=0) as memory:
        addresses = (0 if at is None else arguments[at] for _, at in call.paths)
        texts = [os.pread(memory.fileno(), 4096, at) if at else b"" for at in addresses]
        if name == "openat2":  # its flags are in a structure
            flags = int.from_bytes(os.pread(memory.fileno(), 8, flags), "little")
    if name == "bind":
        texts = [texts[0][2 : arguments[2]] if texts[0][:1] == bytes([_AF_UNIX]) else b""]
    if (name == "openat2" and not flags & _WRITING) or (name == "bind" and texts[0][:1] in b"\0"):
        return None
    paths: list[str] = []
    for (place, _), text in zip(call.paths, texts, strict=True):
        descriptor = _AT_FDCWD if place is None else ctypes.c_int(arguments[place]).value
        start = f"{process}/cwd" if descriptor == _AT_FDCWD else f"{process}/fd/{descriptor}"
        path = os.path.join(start, os.fsdecode(text.partition(b"\0")[0])).rstrip("/")
        for alias, meaning in _OWN_DESCRIPTORS.items():  # or they would resolve to ours
            if f"{path}/".startswith(f"{alias}/"):
                path = f"{process}/{meaning}{path.removeprefix(alias)}"
        folder, last = os.path.split(path)
        follows = not paths and call.follows != bool(flags & call.toggle)
        if follows or path == start or last in (".", ".."):
            paths.append(os.path.realpath(path))
        else:
            paths.append(os.path.join(os.path.realpath(folder), last))
    return Change(call.kind, tuple(paths), flags)
