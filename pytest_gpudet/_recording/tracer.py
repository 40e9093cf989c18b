"""Write the trace of one run. It may be sent to another process, and answers only through files."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.nodes import Plan
from pytest_gpudet._libraries.ops import UNFOLLOWED
from pytest_gpudet._patching.callers import frame_owner
from pytest_gpudet._patching.ownership import Owner, owner, shorten
from pytest_gpudet._recording import store
from pytest_gpudet._recording.graph import Chunk, Ending
from pytest_gpudet._recording.recording import Recording
from pytest_gpudet._values import checks
from pytest_gpudet._values.recorder import Origin, Values
from pytest_gpudet._values.run import Run

UNTRACED_RANKS = "ranks that the program started"


class Tracer(NamedTuple):
    path: Path  # of the trace
    draft: Path  # where it is written until the run has ended well, if it would replace another
    note: Path  # is given the reason, if the trace cannot be written
    header: store.Header
    root: str  # paths are spelled from here
    has_peers: bool = False  # every rank records, and a draft is kept until all have ended well

    @contextmanager
    def recording(self, run: Run) -> Iterator[None]:
        """Writes the trace while the block runs. No failure to write stops the run."""
        __tracebackhide__ = True
        target, writer = self.draft if self.path.exists() else self.path, None
        with self._noting_failure():
            writer = store.Writer(target, self.header._replace(seed=run.seed), self._relative)

        def write(chunk: Chunk) -> None:
            with self._noting_failure():
                if writer and not self.note.exists():
                    writer.add(chunk)

        plan = Plan(
            self.header.most_rows > 0, expects_ranks=self.has_peers, on_host=self.header.on_host
        )
        recording, unread = Recording(plan, write), Run(run.seed, everything=True)
        checks.listeners.append(hear := partial(_hear, recording, run, unread))
        ending: Ending = "crashed"
        try:
            with recording.watching(run.is_paused):
                yield
            ending = "returned"
        except BaseException as error:
            ending = _ending(error)
            raise
        finally:
            checks.listeners.remove(hear)
            with self._noting_failure():
                if writer and recording.is_ours() and not self.note.exists():
                    ending = "stopped" if run.steps.have_ended else ending
                    self._end(writer, recording, run, unread.values(), ending)
            if writer:
                writer.close()

    def _end(
        self, writer: store.Writer, recording: Recording, run: Run, unread: Values, ending: Ending
    ) -> None:
        """`unread` has the arrays of which the test checks only the shape."""
        outputs = recording.outputs.of(run.values()) + recording.outputs.of_models()
        outputs += [each._replace(standing="returned") for each in recording.outputs.of(unread)]
        if run.steps.most > run.steps.count:
            recording.hidden_by.add(UNTRACED_RANKS)
            if all(each.standing in ("held", "returned") for each in outputs):
                recording.hidden_by.add(UNFOLLOWED)  # so the launcher's variables give no pass
        recording.flush()
        writer.end(outputs, sorted(recording.hidden_by), ending, _versions(recording.files()))
        if ending != "crashed" and self.draft.exists() and not self.has_peers:
            self.draft.replace(self.path)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                self.note.write_text(error.strerror or str(error))

    def _relative(self, site: str) -> str:
        """Spells a `file:line` from the project's root or its package, or else by its name."""
        found = shorten(site, self.root)
        return os.path.basename(found) if os.path.isabs(found) else found


@problems.contained("trace the operands of a check")
def _hear(recording: Recording, run: Run, unread: Run, check: checks.Check) -> None:
    """Gives each operand a node. `unread` takes the arrays whose shape alone is checked."""
    if frame_owner(check.caller) is Owner.USER and recording.is_ours() and not run.is_paused():
        for text, value in islice(check.arguments.items(), 2):
            recording.lines.note_operand(value)
            if check.kind == "shape":
                unread.take(text, value, "", Origin.HELD, text)


def _ending(error: BaseException) -> Ending:
    if isinstance(error, SystemExit):
        return "crashed" if error.code else "returned"
    is_check = isinstance(error, AssertionError) or type(error).__name__ == "Failed"  # pytest's
    return "failed" if is_check else "crashed"


def _versions(files: Iterable[str]) -> dict[str, str]:
    """Returns the versions of the array libraries, and of the packages that those files are in."""
    libraries = [each for each in files if owner(each) is Owner.LIBRARY]
    modules = [each.module for each in registry.loaded()]
    for name, module in list(sys.modules.items()):
        if "." not in name and isinstance(
            file := getattr(module, "__dict__", {}).get("__file__"), str
        ):
            start = file.removesuffix("__init__.py")
            modules += [module] if any(each.startswith(start) for each in libraries) else []
    versions = {
        getattr(x, "__name__", ""): getattr(x, "__dict__", {}).get("__version__") for x in modules
    }
    return {name: str(x) for name, x in sorted(versions.items()) if isinstance(x, str)}
