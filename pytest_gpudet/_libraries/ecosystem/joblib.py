"""joblib's worker processes, which outlive the call that started them, and its saved files."""

import sys
from collections.abc import Iterator

from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.training import Saver


class Joblib(Library):
    needs = ("Parallel", "delayed")

    def savers(self) -> Iterator[Saver]:
        yield Saver(self.module.dump, "filename", ("value",))

    def restart_workers(self) -> None:
        module = sys.modules.get("joblib.externals.loky.reusable_executor")
        if executor := getattr(module, "_executor", None):
            executor.shutdown(wait=True, kill_workers=True)
