"""`--the-rest` runs the slow tests, and those that the last run skipped for want of a library."""

from tests import simgpu

_KEY = "tests/skipped"


def pytest_addoption(parser):
    parser.addoption("--the-rest", action="store_true", help="run what is slow or was last skipped")


def pytest_configure(config):
    # The pytest on the simulator reports to another, as a worker does.
    reports_to_another = hasattr(config, "workerinput") or simgpu.simulated()
    if config.getoption("the_rest"):
        config.pluginmanager.register(_Selector(set(config.cache.get(_KEY, []))))
    elif hasattr(config, "cache") and not reports_to_another:
        config.pluginmanager.register(_Recorder())


class _Recorder:
    def __init__(self):
        self._skipped = set()

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self._skipped.add(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        session.config.cache.set(_KEY, sorted(self._skipped))


class _Selector:
    def __init__(self, skipped):
        self._skipped = skipped

    def pytest_collection_modifyitems(self, config, items):
        wanted = {x for x in items if any(node.nodeid in self._skipped for node in x.listchain())}
        wanted |= {each for each in items if each.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[each for each in items if each not in wanted])
        items[:] = [each for each in items if each in wanted]
