"""Bring a Python process that the program starts under the watch, and then step aside."""

import importlib
import os
import sys


def _join(site: str) -> None:
    # The package's own `__init__` imports pytest, which is slow, and which a program may notice.
    package = type(sys)("pytest_gpudet")
    package.__path__ = [os.path.dirname(os.path.dirname(site))]
    before = set(sys.modules)
    sys.modules.setdefault(package.__name__, package)
    try:
        importlib.import_module("pytest_gpudet._files.watch").join()
    except Exception:  # an older Python, or the audit is over: the scan sees what this one changes
        return
    finally:
        for name in set(sys.modules) - before:
            if name.partition(".")[0] == package.__name__:
                del sys.modules[name]


def _main() -> None:
    site = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != site]
    ours = sys.modules.pop(__name__)
    _join(site)
    try:
        importlib.import_module(__name__)  # the one that this file hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


_main()
