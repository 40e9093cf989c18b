"""Importing this keeps pytest from rewriting the asserts of our other modules.

It would for any plugin, and so ignore the bytecode that pip compiled. Where no bytecode may be
written, as in many CI images, each start of pytest would then compile the whole plugin.
The one use of pytest's private API outside `compat`, which is too large to come first.
"""

import sys


def unmark() -> None:
    for finder in sys.meta_path:
        if hasattr(finder, "_marked_for_rewrite_cache"):
            marked: set[str] = getattr(finder, "_must_rewrite", set())
            marked -= {x for x in marked if x.partition(".")[0] in ("pytest_gpudet", "gpuops")}
            finder._marked_for_rewrite_cache.clear()


unmark()
