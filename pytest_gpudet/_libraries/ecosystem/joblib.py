"""joblib's worker processes, which outlive the call that started them."""

import sys

from pytest_gpudet._libraries.adapter import Library


class Joblib(Library):
    needs = ("Parallel", "delayed")

    def restart_workers(self) -> None:
        module = sys.modules.get("joblib.externals.loky.reusable_executor")
        if executor := getattr(module, "_executor", None):
            executor.shutdown(wait=True, kill_workers=True)
