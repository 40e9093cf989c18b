"""Thread counts that a suite has fixed for itself, which shaking must leave as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_gpudet._harness.config.options import Options
from pytest_gpudet._libraries import registry


class ThreadCounts:
    def __init__(self, options: Options) -> None:
        self._wanted = options.diagnose or "threads" in options.shake
        self._fixed: dict[object, int] = {}
        if self._wanted:  # the first conftests have run by now
            for counts in filter(None, (each.thread_counts() for each in registry.loaded())):
                if counts[0] != counts[1]:
                    self._fixed[None] = counts[1]

    @contextmanager
    def watching(self, scope: object) -> Iterator[None]:
        """Around a wider fixture's set-up, or collection, whose scope is None."""
        if not self._wanted:
            yield
            return
        from pytest_gpudet._conditions.threads import watch_count

        chosen = watch_count(registry)
        yield
        if (count := chosen()) is not None:
            self._fixed[scope] = count

    def fixed_for(self, item: pytest.Item) -> int | None:
        scopes = (*reversed(item.listchain()), None)
        return next((self._fixed[each] for each in scopes if each in self._fixed), None)
