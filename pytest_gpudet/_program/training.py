"""Record a program's optimizer steps and saved files, in its own process and in its ranks."""

import atexit
import ctypes
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pytest_gpudet._libraries import problems, registry
from pytest_gpudet._libraries.training import OptimizerStep
from pytest_gpudet._patching.attributes import replace_variable
from pytest_gpudet._program.ending import Ending, LastStep, is_main_thread
from pytest_gpudet._values import channel
from pytest_gpudet._values.recorder import Origin
from pytest_gpudet._values.run import Run, Stray
from pytest_gpudet._values.unasked.saves import Saved, watch_saves

_ORDERS = "GPUDET_STEPS"  # for a child process; site/sitecustomize.py looks for it
_SITE = str(Path(__file__).with_name("site"))
_PR_SET_PDEATHSIG = 1
_LARGEST_SENT = 2**16  # bytes of an array that a child saves. Of a larger one it sends the digest
_in_force = ExitStack()  # in a child, for as long as it lives


class Training:
    """Watches one run. A child that the program forks inherits it."""

    def __init__(self, run: Run, pid: int | None) -> None:
        """`pid` is the process to which the run belongs, or None if that is not this one."""
        self._run, self._pid = run, pid
        self._ending: Ending | None = None
        self._lock = threading.Lock()
        self.files: dict[str, str] = {}  # what it has saved, by the name of each value

    def watch(self, stack: ExitStack) -> None:
        """Watch the steps and saves until `stack` closes."""
        run = self._run
        if run.steps.last is not None and is_main_thread():
            self._ending = Ending()
            stack.callback(self._ending.close)
        named = run.steps.need_names
        stack.enter_context(
            registry.overlay("see the steps of", lambda x: x.watch_steps(self._on_step, named))
        )
        if run.implicit is not None and not run.steps.alone:
            stack.enter_context(
                registry.overlay("see the saves of", lambda x: watch_saves(x, self._on_save))
            )

    def _on_step(self, step: OptimizerStep) -> None:
        __tracebackhide__ = True
        log, rank, is_child = self._run.steps, self._rank(), os.getpid() != self._pid
        if is_child and rank is None:  # a pool's worker, whose tasks come to it by chance
            return
        with self._lock:
            is_late = log.last is not None and log.count >= log.last
            log.count += not is_late
            if is_child and not is_late:
                log.send(step, rank)
            elif not is_late and self._run.implicit is not None:
                log.add(step, rank)
        if log.count == log.last:
            self._end(step, is_late=is_late)

    def _end(self, step: OptimizerStep, *, is_late: bool) -> None:
        __tracebackhide__ = True
        at_once = is_main_thread() and not step.is_deferred
        if not (at_once or self._run.steps.alone):
            self._run.steps.alone = True
            why = "--steps cannot end it at an exact point, as its steps run asynchronously"
            self._run.left_out["all but the steps"] = why
        if self._ending is not None and (is_late or not at_once):
            self._ending.soon()
        if os.getpid() != self._pid and not is_late:
            atexit.register(_leave_group)
        if at_once:
            raise LastStep

    def _rank(self) -> int | None:
        ranks = (library.rank() for library in registry.loaded())
        rank = next((each for each in ranks if each is not None), None)
        given = os.environ.get("RANK", "") if self._pid is None else ""
        return int(given) if rank is None and given.isdecimal() else rank

    def _on_save(self, saved: Saved) -> None:
        run, name, is_child = self._run, saved.name, os.getpid() != self._pid
        if run.steps.have_ended:
            return
        # Named by step, so that checkpoints that are saved on a timer are not mismatched.
        if run.steps.count and is_main_thread():
            name += f" (step {run.steps.count})"
        if is_main_thread() and not is_child:
            self.files[name] = saved.file
            run.take(name, saved.contents, saved.where, Origin.CHECKED, "")
            return
        alone = Run(run.seed, everything=True)
        alone.take(name, saved.contents, saved.where, Origin.CHECKED, "")
        assert alone.implicit is not None
        leaves = {
            key: x if x.data is None or len(x.data) <= _LARGEST_SENT else x._replace(data=None)
            for key, x in alone.implicit.values.items()
        }
        if leaves and is_child:
            channel.send("value", Stray(name, leaves))
        elif leaves:
            run.add_stray(Stray(name, leaves))


def _leave_group() -> None:
    """The program would have done this at its end, and gloo may abort if nobody does."""
    with suppress(Exception):
        sys.modules["torch.distributed"].destroy_process_group()


@contextmanager
def watching(run: Run) -> Iterator[Training]:
    """Watch this process, and each Python that it starts once that has imported PyTorch."""
    with ExitStack() as stack:
        (training := Training(run, os.getpid())).watch(stack)
        orders = [run.steps.last, run.steps.alone, run.implicit is not None]
        path = os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")]))
        stack.callback(replace_variable(_ORDERS, json.dumps(orders)))
        stack.callback(replace_variable("PYTHONPATH", path))
        yield training


def join() -> None:
    """Start watching a child process."""
    problems.listener = lambda problem: channel.send("problem", problem)
    last, alone, everything = json.loads(os.environ[_ORDERS])
    run = Run(0, everything=everything)
    run.steps.last, run.steps.alone = last, alone
    Training(run, None).watch(_in_force)
    # torchrun gives each rank a session of its own, so killing its group would leave them running.
    is_ours = os.environ.get(channel.VARIABLE, "").startswith(f"{os.getppid()} ")
    if sys.platform == "linux" and is_ours and "TORCHELASTIC_RUN_ID" in os.environ:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
