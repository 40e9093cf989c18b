"""The command that brings a program's failure back."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from pytest_gpudet._command import pytest_arguments
from pytest_gpudet._command.runner import ProgramRunner
from pytest_gpudet._harness.session.reproduce import Command, Commands
from pytest_gpudet._values import secrets


class ProgramCommands(Commands):
    program: ProgramRunner | None = None

    def quick(self, item: pytest.Item, argument: str) -> str:
        return ""  # for a crash note, but a program's crash is not ours

    def for_test(
        self,
        node: Any,
        *,
        before: Sequence[pytest.Module | pytest.Item] = (),
        after: Sequence[pytest.Module] = (),
        env: Mapping[str, str] | None = None,
        **overrides: object,
    ) -> Command:
        option, program = self._config.option, self.program
        assert program is not None
        flags, words = self.our_flags(overrides), option.program
        if program.diagnosis:  # it does not seed, and with --seed we would do that for it
            flags = [each for each in flags if not each.startswith("--gpudet-seed=")]
        if option.keep_files:
            flags.append("--keep-files")
        if (steps := overrides.get("steps") or option.steps) and not program.files.unwatched:
            flags.append(f"--steps={steps}")
        ours, head = [each.replace("gpudet-", "", 1) for each in flags], launcher() or ["gpudet"]
        shown = [head[0], *_hide_launcher(head[1:]), *ours, *program.shown]
        command = Command({**self._env(), **(env or {})}, [*pytest_arguments(words), *flags], shown)
        program.typed[str(command)] = str(command._replace(shown=[*head, *ours, *words]))
        return command


def launcher() -> list[str]:
    """If this process is a rank, return its launcher's command up to our own arguments."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys() or not sys.argv[1:]:
        return []
    with suppress(OSError):
        words = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
        head, tail = words[: 1 - len(sys.argv)], words[1 - len(sys.argv) :]
        if tail == sys.argv[1:] and head[1:]:
            name = os.path.basename(head[1])  # of a script that its interpreter was given
            return [name, *head[2:]] if shutil.which(name) == head[1] else head
    if count := os.environ.get("LOCAL_WORLD_SIZE"):
        return ["torchrun", f"--nproc-per-node={count}", "-m", "pytest_gpudet"]
    return []


def _hide_launcher(words: list[str]) -> list[str]:
    """The name of a module or of a subcommand, such as `launch`, is no value."""
    names = (before in ("", "-m", "--module", "--no-python") for before in ["", *words])
    return [
        a if is_name else b
        for a, b, is_name in zip(words, secrets.hide(words), names, strict=False)
    ]
