"""Hide the values on a command line that could be secrets, before it is printed or stored."""

import os
import re
from collections.abc import Sequence

from pytest_gpudet._report.words import HIDDEN

_NUMBER = r"[-+]?(\d{1,7}(\.\d{0,8})?|\.\d{1,8})(e[-+]?\d{1,3})?"
_WORDS = (
    r"true|false|yes|no|on|off|none|null|auto|all|default"
    r"|(cpu|gpu|cuda|mps|xpu|tpu|rocm)(:\d{1,3})?|gloo|nccl|numpy|cupy|torch|jax|triton"
    r"|(b?float|u?int|complex|fp|bf|tf)(8|16|32|64|128)?|half|double"
)
_PLAIN = re.compile(rf"(?i){_NUMBER}|{_WORDS}")
_OPTION = re.compile(r"--[A-Za-z][\w.-]{0,60}|-[A-Za-z]|--?")
_SETTING = re.compile(r"(--|[+~]{0,2})[A-Za-z_][\w./@-]{0,60}=(?=[^=])")
# A name can only hide more: even a short number is a secret after --pin.
_SECRET = re.compile(r"(?i)pass(?!es)|pwd|secret|token(?!s|iz)|key|auth|cred|otp|(?<![a-z])pin\W*$")


def hide_value(option: str, value: str) -> str:
    """Return an option's value if it is plainly harmless, and otherwise `<hidden>`.

    Harmless are short numbers, a few words such as `true` and `cuda`, and paths that exist.
    """
    return value if _is_plain(value) and not _SECRET.search(option) else HIDDEN


def hide(words: Sequence[str]) -> list[str]:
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
        elif _is_plain(word) or (_is_plain(value) and not _SECRET.search(name)):
            shown.append(word)
        else:
            shown.append(name + HIDDEN)
        option = ""
    return shown


def _split(word: str) -> tuple[str, str]:
    """Return the name and the value of `--name=value`, `name=value` or `-nVALUE`."""
    if named := _SETTING.match(word) or re.match(r"-[A-Za-z](?=.)", word):
        return named[0], word[named.end() :]
    return "", word


def _is_plain(value: str) -> bool:
    parts = re.split(r"[,x ]+", value.strip("[]()"))
    is_short = len(parts) <= 8 and sum(map(str.isdigit, value)) <= 15 and " " not in value
    is_list = is_short and all(map(_PLAIN.fullmatch, parts))
    return bool(not value or _PLAIN.fullmatch(value) or is_list or os.path.exists(value))
