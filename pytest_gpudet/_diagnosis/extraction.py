"""Write a script for each op that varies, and run it once to see whether it reproduces that."""

import itertools
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis import locate
from pytest_gpudet._diagnosis.diagnosis import Source
from pytest_gpudet._diagnosis.evidence import Evidence, Fact
from pytest_gpudet._diagnosis.lab import Lab
from pytest_gpudet._libraries.ops import Reproducer
from pytest_gpudet._runs.trials import Halt

_RUNS = 5  # at most: in any one of them, a race may not show
_PATIENCE = 120  # seconds for a script, which stops replaying long before
_NOT_SEEN = Reproducer(obstacle="the op did not vary again on replay")


def with_scripts(lab: Lab, sources: list[Source], base: Conditions) -> list[Source]:
    """Give each source a script, if --gpudet-extract asks for that."""
    if (folder := lab.subject.extract) is None:
        return sources
    found: dict[object, Reproducer] = {}
    with suppress(Halt):
        for _ in range(_RUNS):
            if wanted := frozenset(each.place.key for each in sources).difference(found):
                replayed = base.using(replay=True, extract=wanted, frozen_ops=frozenset())
                observed = lab.run(locate.filled(replayed)).observed
                varying = observed.varying if observed else ()
                found |= {x.place.key: x.reproducer for x in varying if x.reproducer}
    return [_with_script(each, folder, found.get(each.place.key, _NOT_SEEN)) for each in sources]


def _with_script(source: Source, folder: Path, reproducer: Reproducer) -> Source:
    outcome = Fact.NO_SCRIPT(why=reproducer.obstacle)
    if reproducer.obstacle is None:
        try:
            script = _write(folder, source.place.op or "", reproducer)
        except OSError as error:
            outcome = Fact.NO_SCRIPT(why=error)
        else:
            is_emulated = any(each.fact is Fact.EMULATED for each in source.evidence)
            outcome = _try(script, is_emulated)
            source = source._replace(script=str(script))
    return source._replace(evidence=(*source.evidence, outcome))


def _write(folder: Path, op: str, reproducer: Reproducer) -> Path:
    """Write the files to a new folder, unless an existing one has the same contents."""
    files = {"reproduce.py": reproducer.script.encode(), "inputs.bin": reproducer.inputs}
    folder.mkdir(parents=True, exist_ok=True)
    for own in (folder / f"{op}-{number}" for number in itertools.count(1)):
        try:
            own.mkdir()
        except FileExistsError:
            with suppress(OSError):
                if all((own / name).read_bytes() == data for name, data in files.items()):
                    break
        else:
            for name, data in files.items():
                (own / name).write_bytes(data)
            break
    return own / "reproduce.py"


def _try(script: Path, is_emulated: bool) -> Evidence:
    shown = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    env = {name: value for name, value in os.environ.items() if not name.startswith("GPUDET_")}
    try:
        done = subprocess.run(
            [sys.executable, script], env=env, capture_output=True, timeout=_PATIENCE, check=False
        )
    except subprocess.TimeoutExpired:
        return Fact.SCRIPT_FAILS(script=shown, error="it took too long")
    # Python itself exits with 1 where it cannot even import PyTorch.
    if done.returncode == 1 and b"varies" in done.stdout:
        return Fact.SCRIPT_VARIES(script=shown)
    if done.returncode == 0:
        return (Fact.SCRIPT_FOR_GPU if is_emulated else Fact.SCRIPT_STEADY)(script=shown)
    words = done.stderr.decode(errors="replace").strip().splitlines()
    return Fact.SCRIPT_FAILS(
        script=shown, error=words[-1] if words else f"status {done.returncode}"
    )
