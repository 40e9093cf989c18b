"""Build the command that reproduces a program's failure."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from pytest_gpudet._command import pytest_arguments
from pytest_gpudet._command.runner import ProgramRunner
from pytest_gpudet._harness.session.ranks import hide_launcher, launcher
from pytest_gpudet._harness.session.reproduce import Command, Commands


class ProgramCommands(Commands):
    program: ProgramRunner | None = None

    def quick(self, item: pytest.Item, argument: str) -> str:
        return ""  # Only crash notes use this, and a program's crash does not kill gpudet.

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
        if program.diagnosis:  # The program forgot to seed, and --seed would hide that.
            flags = [each for each in flags if not each.startswith("--gpudet-seed=")]
        if option.keep_files:
            flags.append("--keep-files")
        if (steps := overrides.get("steps") or option.steps) and not program.files.unwatched:
            flags.append(f"--steps={steps}")
        ours = [each.replace("gpudet-", "", 1) for each in flags]
        head = launcher("pytest_gpudet") or ["gpudet"]
        shown = [head[0], *hide_launcher(head[1:]), *ours, *program.shown]
        command = Command({**self._env(), **(env or {})}, [*pytest_arguments(words), *flags], shown)
        program.typed[str(command)] = str(command._replace(shown=[*head, *ours, *words]))
        return command
