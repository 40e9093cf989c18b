"""Phrases that several reports share."""

from pytest_gpudet._values.secrets import HIDDEN as HIDDEN

ON_HIDDEN = (
    f"Replace {HIDDEN} with the value that you passed. It was hidden in case it is a secret."
)


def printable(text: str) -> str:
    """Escape lone surrogates, which stand for bad bytes and cannot be sent or stored."""
    return text.encode("utf-8", "backslashreplace").decode()


def short_flags(text: str) -> str:
    """Spell the flags in a message as the `gpudet` command takes them."""
    return text.replace("--gpudet-", "--")


def footer(seed: object, base_seed: object, command: object) -> str:
    return f"Seed {seed}, base seed {base_seed}.\n{reproduce(command)}"


def reproduce(command: object) -> str:
    line = f"Reproduce: {command}"
    if HIDDEN not in line:
        return line
    return f"{line}\n  {ON_HIDDEN}"


def header(base_seed: int) -> str:
    return f"gpudet: --gpudet-seed={base_seed}"
