"""Record what a program passes to `torch.save`, `numpy.save` and similar functions."""

import functools
import linecache
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.training import Saver
from pytest_gpudet._patching.attributes import Undo, together
from pytest_gpudet._patching.callers import is_pytests, own_stack, walk_stack
from pytest_gpudet._patching.code_swap import observe
from pytest_gpudet._patching.ownership import Owner

_WORD = re.compile(r"[^\W_]+")
_ENDING = re.compile(r"\.(pth?|np[yz]|safetensors|ckpt|bin|txt|csv|pkl)(\.\w{2,4})?$")


class Saved(NamedTuple):
    file: str  # the name to show to the user
    name: str  # the value's name, which is the same in every run
    contents: object
    where: str


def watch_saves(library: Library, on_save: Callable[[Saved], object]) -> Undo:
    """Until undone, call `on_save` before one of the library's functions saves arrays."""

    def on_call(saver: Saver, frame: FrameType) -> None:
        with problems.contained(f"see what {library} saves"):
            on_save(_saved(f"{library}.{saver.function.__name__}", saver, frame))

    savers = library.savers()
    return together(*(observe(x.function, functools.partial(on_call, x)) for x in savers))


def _saved(function: str, saver: Saver, frame: FrameType) -> Saved:
    given = frame.f_locals
    parts = [given[name] for name in saver.contents if name in given]
    if len(parts) > 1:  # `savez` has arrays by position, and others by name
        arrays = {f"arr_{n}": each for n, each in enumerate(parts[0])} | parts[1]
        parts = [{name: saver.as_saved(each) for name, each in arrays.items()}]
    contents = saver.as_saved(parts[0])
    where, target = "".join(own_stack(frame)[-1:]), given.get(saver.file or "")
    path = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", 0)
    if not isinstance(path, str | bytes | os.PathLike):  # Lightning, for one, saves to a buffer.
        return Saved(f"what {function} was given", function, contents, where)
    file = os.path.basename(os.fsdecode(path))
    return Saved(file, _steady_name(file, frame), contents, where)


def _steady_name(file: str, frame: FrameType | None) -> str:
    """Replace the end of a name with `*`, from the first part that may be a date or random.

    A part is kept if it appears in the arguments or in the running code.
    """
    texts = [(text := " ".join(sys.argv), frozenset(_WORD.findall(text)))]
    for each, kind in walk_stack(frame):
        if is_pytests(each.f_code.co_filename):
            break
        if kind in (Owner.USER, Owner.LIBRARY):
            texts.append(_source(each.f_code.co_filename))
    whole = re.compile(rf"(?<![\w.-]){re.escape(file)}(?![\w.-])")
    if not file[:1].isdigit() and any(file in text and whole.search(text) for text, _ in texts):
        return file
    ending = found[0] if (found := _ENDING.search(file)) else ""
    for part in _WORD.finditer(file.removesuffix(ending)):
        word = part[0]
        if not (word.isalpha() and len(word) > 2 and any(word in words for _, words in texts)):
            return f"{file[: part.start()]}*{ending}"
    return file


@functools.lru_cache(maxsize=64)
def _source(file: str) -> tuple[str, frozenset[str]]:
    text = "".join(linecache.getlines(file))
    return text, frozenset(_WORD.findall(text))
