"""Hide the values on a command line that could be secrets, before it is printed or stored."""

import ast
import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

from pytest_gpudet._patching.ownership import file_of, is_own

HIDDEN = "<hidden>"
hidden: Callable[[], Collection[str]] = tuple
"""Returns the words that must not appear in the names of values. Each invocation sets its own."""

_LONG = 8  # A value of this many characters is unlikely to occur inside a name by chance.
_NUMBER = r"[-+]?(\d{1,7}(\.\d{0,8})?|\.\d{1,8})(e[-+]?\d{1,3})?"
_WORDS = (
    r"true|false|yes|no|on|off|none|null|auto|all|default"
    r"|(cpu|gpu|cuda|mps|xpu|tpu|rocm)(:\d{1,3})?|gloo|nccl|numpy|cupy|torch|jax|triton"
    r"|(b?float|u?int|complex|fp|bf|tf)(8|16|32|64|128)?|half|double"
    r"|c10d|static|(localhost|127\.0\.0\.1)(:\d{1,5})?"
)
_PLAIN = re.compile(rf"(?i){_NUMBER}|{_WORDS}")
_OPTION = re.compile(r"--[A-Za-z][\w.-]{0,60}|-[A-Za-z]|--?")
_SETTING = re.compile(r"(--|[+~]{0,2})[A-Za-z_][\w./@-]{0,60}=(?=[^=])")
# After an option with such a name, as with --pin, even a short number is hidden.
_SECRET = re.compile(r"(?i)pass(?!es)|pwd|secret|token(?!s|iz)|key|auth|cred|otp|(?<![a-z])pin\W*$")


def hide_value(option: str, value: str, sources: Sequence[str] = ()) -> str:
    """Return an option's value if it is plainly harmless, and otherwise `<hidden>`.

    Harmless are short numbers, a few words such as `true` and `cuda`, paths that exist, and the
    literals in `sources`, which are the user's Python files.
    """
    return value if _is_plain(value, sources) and not _SECRET.search(option) else HIDDEN


def hide(words: Sequence[str], sources: Sequence[str] = ()) -> list[str]:
    """Hide the values among the arguments of a program whose options we do not know."""
    shown, option = [], ""
    for word in words:
        if _OPTION.fullmatch(word) and not (_SECRET.search(option) and word[:2] != "--"):
            shown.append(option := word)
            continue
        name, value = _split(word)
        is_option = name.startswith("--") or (name.startswith("-") and not _SECRET.search(option))
        option = "" if is_option else option
        if _SECRET.search(option):  # what looks like a name may be part of the secret
            shown.append(HIDDEN)
        elif _is_plain(word, sources) or (_is_plain(value, sources) and not _SECRET.search(name)):
            shown.append(word)
        else:
            shown.append(name + HIDDEN)
        option = ""
    return shown


def hide_arguments(program: Sequence[str], sources: Sequence[str] = ()) -> list[str]:
    """Hide the values among the words that would follow `python`."""
    start = 2 if program[0] == "-m" else 1
    return [*program[:start], *hide(program[start:], sources)]


def _split(word: str) -> tuple[str, str]:
    """Return the name and the value of `--name=value`, `name=value` or `-nVALUE`."""
    if named := _SETTING.match(word) or re.match(r"-[A-Za-z](?=.)", word):
        return named[0], word[named.end() :]
    return "", word


def _is_plain(value: str, sources: Sequence[str]) -> bool:
    parts = re.split(r"[,x ]+", value.strip("[]()"))
    is_short = len(parts) <= 8 and sum(map(str.isdigit, value)) <= 15 and " " not in value
    is_list = is_short and all(map(_PLAIN.fullmatch, parts))
    if not value or _PLAIN.fullmatch(value) or is_list or os.path.exists(value):
        return True

    def is_literal(word: str) -> bool:
        return any(_has_literal(file, word) for file in sources)

    return is_literal(value) or all(map(is_literal, value.split(",")))


@functools.cache
def _has_literal(file: str, word: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        if os.fsencode(word) in (source := Path(file).read_bytes()):
            with warnings.catch_warnings(action="ignore"):  # The import has already shown them.
                nodes = ast.walk(ast.parse(source))
            return any(isinstance(x, ast.Constant) and str(x.value) == word for x in nodes)
    return False


def own_files() -> list[str]:
    """Return the files of the user's modules that are loaded."""
    return [file_of(name) for name in list(sys.modules) if is_own(name)]


def hidden_values(given: Sequence[str], shown: Sequence[str]) -> list[str]:
    """Return the values that `shown` has hidden."""
    pairs = zip(given, shown, strict=True)
    return [a.removeprefix(b.removesuffix(HIDDEN)) for a, b in pairs if a != b]


def redact(text: str, values: Collection[str]) -> str:
    """Hide each value in the text. A short value is hidden only where it is a whole word."""
    forms = sorted({x for value in values for x in (value, repr(value)[1:-1])}, key=len)[::-1]
    for form in forms:
        word = re.escape(form)
        pattern = word if len(form) >= _LONG else rf"(?<![^\W_])(?<!\w\.){word}(?![^\W_])"
        text = HIDDEN.join(re.sub(pattern, HIDDEN, part) for part in text.split(HIDDEN))
    return text
