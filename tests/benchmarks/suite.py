"""A test file, run as a whole pytest process."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path


class Suite:
    """One test file in a folder of its own, run with only the plugins that are named."""

    def __init__(self, root: Path, text: str) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=root))
        (self.folder / "test_it.py").write_text(textwrap.dedent(text))
        (self.folder / "empty.py").touch()
        (self.folder / "pytest.ini").write_text("[pytest]\n")

    def run(self, *arguments: str, status: int | None = 0) -> float:
        """Run pytest, and return its peak memory in MB. A `status` of None allows any."""
        return self._python("-m", "pytest", "-q", *arguments, status=status)

    def script(self) -> float:
        return self._python("test_it.py", status=0)

    def command(self, *flags: str, status: int = 0) -> float:
        """Give the file to the `gpudet` command, as a script."""
        ours = "-m", "pytest_gpudet", "--devices=cpu"
        return self._python(*ours, *flags, "test_it.py", status=status)

    def _python(self, *arguments: str, status: int | None) -> float:
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, cwd=self.folder, env=env, stdout=subprocess.DEVNULL)
        _, result, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(result)
        if status not in (None, process.returncode):
            raise RuntimeError(f"{command} gave status {process.returncode}")
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def numbers(self, file: str) -> list[list[float]]:
        """What the tests wrote, by column."""
        lines = (self.folder / file).read_text().splitlines()
        return [list(map(float, column)) for column in zip(*map(str.split, lines), strict=True)]

    def plain(self) -> float:
        """With an empty plugin, so that pytest searches the installed packages as ever."""
        return self.run("-pempty")

    def ours(self, *arguments: str, status: int = 0) -> float:
        return self.run("-pgpudet", "--gpudet-devices=cpu", *arguments, status=status)


def trivial(count: int, imports: str = "") -> str:
    return imports + "".join(f"\ndef test_{n}(): pass" for n in range(count))
