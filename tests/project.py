"""A user's project in a temporary folder, run with the real `pytest` in a process of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from tests import forks

BASE_SEED = 1207
_PATIENCE = 300
# Whatever would tie a project's run to the one that is testing it.
_NOT_INHERITED = ("PYTEST_", "GPUDET_", "PYTHONHASHSEED", "CI", "COV_", "FORCE_COLOR")
# Variables that are read as Python or a library starts, so that a fork would not heed them.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "MKL_", "OMP_", "OPENBLAS_", "SIMGPU_", "TORCH")
# Slow imports, each with the sign that a project's files will make it.
_SLOW_IMPORTS = {
    "torch": r"^(import|from) .*\btorch\b",
    "torch._dynamo": r"\btorch\.(optim|compile)\b",
    "transformers.modeling_utils": r"^(import|from) .*\btransformers\b",
}


def wait_for(path):
    deadline = time.monotonic() + _PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@dataclass
class Result:
    status: int
    output: str
    report: dict | None

    def __repr__(self):
        return f"<exit status {self.status}>\n{self.output}"

    @property
    def tests(self):
        """The report's entries, by node id without the path."""
        return {each["nodeid"].partition("::")[2]: each for each in self.report["tests"]}

    @property
    def test(self):
        [only] = self.report["tests"]
        return only

    @property
    def outcomes(self):
        return {name: each["outcome"] for name, each in self.tests.items()}

    def expect(self, status=0, *texts):
        """Check the exit status, and that the output has each text and no crash of pytest's."""
        assert self.status == status, self.output
        assert "INTERNALERROR" not in self.output, self.output
        for text in texts:
            assert text in self.output, self.output
        return self


class Project:
    def __init__(self, folder):
        self.path = Path(folder) / "project"
        self.path.mkdir()
        self.locks = Path(folder) / "locks"
        self._report = Path(folder) / "report.json"
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)
        }
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), self.env["PATH"]])
        self.env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "100"}
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.env["PYTEST_DEBUG_TEMPROOT"] = str(folder)
        self.env["XDG_STATE_HOME"] = str(Path(folder) / "state")
        self._first_env = dict(self.env)
        self.plugins = ["gpudet"]
        """Entry-point names. Only these are loaded, in reproduce commands too."""
        self.may_warn = False
        """Whether "gpudet could not ..." is expected. Otherwise it fails the test."""
        self.devices = "cpu"
        """Unless a test says otherwise, so that it means the same on a machine with GPUs."""

    def write(self, text, name="test_it.py"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(file.parent / "__pycache__", ignore_errors=True)  # it may look up to date
        file.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
        return file

    def read(self, name):
        return (self.path / name).read_text("utf-8")

    def environment(self, **extra):
        options = [f"-p {name}" for name in self.plugins]
        options += [f"-o gpudet_devices={self.devices}", f"-o gpudet_lock_dir='{self.locks}'"]
        options.append("-p no:unraisableexception")  # it ends each pytest with five collections
        return {**self.env, "PYTEST_ADDOPTS": " ".join(options), **extra}

    def command(self, *arguments, seed=BASE_SEED):
        """Seeded, unless `seed` is None, so that no test of ours depends on luck."""
        seeding = [] if seed is None else [f"--gpudet-seed={seed}"]
        spreading = ["-p", "xdist"] * any(str(each).startswith("-n") for each in arguments)
        return [sys.executable, "-P", "-m", "pytest", *spreading, *seeding, *map(str, arguments)]

    def run(self, *arguments, seed=BASE_SEED, env=None, cwd=".", under=(), report=True):
        """`under` is a command that runs pytest's, such as the simulator."""
        self._report.unlink(missing_ok=True)
        reporting = [f"--gpudet-report={self._report}"] * report
        command = self.command(*reporting, *arguments, seed=seed)
        if under or self._needs_a_start(env or {}):
            return self._execute([*under, *command], env, cwd)
        source = "\n".join(x.read_text("latin-1") for x in self.path.rglob("*.py") if x.is_file())
        imported = [name for name, sign in _SLOW_IMPORTS.items() if re.search(sign, source, re.M)]
        imported = [x for x in imported if not (self.path / f"{x.partition('.')[0]}.py").exists()]
        request = command[4:], self.path / cwd, self.environment(**env or {})
        return self._result(*forks.run(*request, imported=imported, timeout=_PATIENCE))

    def _needs_a_start(self, extra):
        changed = {name for name, _ in {**self.env, **extra}.items() ^ self._first_env.items()}
        return any(each.startswith(_READ_AT_START) for each in changed - {"PYTHONPATH"})

    def shell(self, command, env=None, cwd=".", under=()):
        """Run a printed command as a user would, in a shell. The result has its report."""
        self._report.unlink(missing_ok=True)
        options = f"{self.environment()['PYTEST_ADDOPTS']} --gpudet-report='{self._report}'"
        return self._execute(
            [*under, "sh", "-c", command], {"PYTEST_ADDOPTS": options, **(env or {})}, cwd
        )

    def start(self, *arguments, env=None, **options):
        """A pytest in the background."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
        return subprocess.Popen(
            self.command(*arguments), cwd=self.path, env=self.environment(**env or {}), **options
        )

    def wait_for_note(self, text):
        """Until a running pytest has said this in its crash note."""
        deadline, folder = time.monotonic() + _PATIENCE, self.path / ".pytest_cache/d/gpudet"
        while not any(text.encode() in each.read_bytes() for each in folder.glob("*")):
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def _execute(self, command, env, cwd):
        done = subprocess.run(
            command,
            cwd=self.path / cwd,
            env=self.environment(**env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=_PATIENCE,
        )
        return self._result(done.returncode, done.stdout)

    def _result(self, status, output):
        assert self.may_warn or "gpudet could not" not in output, output
        report = json.loads(self._report.read_text()) if self._report.exists() else None
        return Result(status, output, report)
