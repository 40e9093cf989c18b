"""All uses of pytest's private API, for pytest 8 and 9."""

import argparse
import ast
import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest
from _pytest import runner, skipping
from _pytest.assertion import rewrite, util
from _pytest.main import FSHookProxy

from pytest_gpudet._patching.attributes import replace, together

_PYTEST_8 = pytest.version_tuple[0] == 8
is_interactive = runner.check_interactive_exception


def raw_ini(config: Any, name: str) -> object:
    """Return an ini value as written. `getini` refuses TOML's numbers and lists for a string."""
    if _PYTEST_8:
        return config.getini(name)
    table = config._inicfg if hasattr(config, "_inicfg") else config.inicfg
    return getattr(table.get(name), "value", None)


def flag_actions(config: Any) -> dict[str, argparse.Action]:
    parser = config._parser
    built = parser._getparser() if _PYTEST_8 else parser.optparser
    actions: dict[str, argparse.Action] = built._option_string_actions
    return actions


def flag_groups(config: Any) -> dict[str, str]:
    """Return the name of the option group of each flag that has been registered."""
    groups = config._parser._groups
    return {
        flag: each.name for each in groups for option in each.options for flag in option.names()
    }


def will_not_run(item: pytest.Item) -> bool:
    """Whether a skip or xfail mark ends the test before its set-up."""
    try:
        xfail = None if item.config.option.runxfail else skipping.evaluate_xfail_marks(item)
        return bool(skipping.evaluate_skip_marks(item) or (xfail and not xfail.run))
    except (Exception, pytest.fail.Exception):  # pytest reports a bad mark at set-up
        return True


def expected_failure(item: pytest.Item) -> str | None:
    """Return the reason of an xfail mark that would excuse a failed assertion."""
    xfail = item.stash.get(skipping.xfailed_key, None)
    if xfail is None or item.config.option.runxfail:
        return None
    raises: Any = xfail.raises
    if raises is None or isinstance(raises, type | tuple):
        excused = raises is None or issubclass(AssertionError, raises)
    else:
        excused = raises.matches(AssertionError())
    return xfail.reason if excused else None


def rewinder(item: Any) -> Callable[[], None]:
    """Return a function that resets an item after a run."""
    properties, markers = list(item.user_properties), list(item.own_markers)
    globs = dict(item.dtest.globs) if isinstance(item, pytest.DoctestItem) else None
    is_method = isinstance(item, pytest.Function) and isinstance(item.parent, pytest.Class)

    def rewind() -> None:
        item.user_properties[:], item.own_markers[:] = properties, markers
        item._report_sections.clear()
        if is_method:
            vars(item).pop("_instance", None)
            item._obj = None
        if globs is not None:
            item.dtest.globs.update(globs)

    return rewind


def function_parameters(item: Any) -> list[object]:
    """Return the item's parametrize values, but for those of shared fixtures."""
    if (callspec := getattr(item, "callspec", None)) is None:
        return []
    scopes = callspec._arg2scope
    return [value for name, value in callspec.params.items() if scopes[name].value == "function"]


def open_request(item: Any) -> None:
    if hasattr(item, "_request") and not item._request:
        item._initrequest()


def close_request(item: Any) -> None:
    """Release the fixtures' values."""
    if hasattr(item, "_request"):
        item._request, item.funcargs = False, None


def is_torn_down(item: Any, nextitem: pytest.Item | None) -> bool:
    needed = nextitem.listchain() if nextitem else []
    return all(node in needed for node in item.session._setupstate.stack)


def finish_teardown(item: Any, nextitem: pytest.Item | None) -> list[tuple[str, str]]:
    """Tear down what `nextitem` does not need, without calling the teardown hook a second time.

    Returns the output. If this raises, the output is with the item's other sections.
    """
    item._report_sections.clear()
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else contextlib.nullcontext():
        item.session._setupstate.teardown_exact(nextitem)
    return [(f"Captured {key} {when}", text) for when, key, text in item._report_sections]


@contextlib.contextmanager
def without_formatting(item: Any) -> Iterator[None]:
    """Skip the formatting of tracebacks and of arrays in asserts, which takes milliseconds."""
    names = ("repr_failure", "_repr_failure_py")
    show, explain = rewrite._saferepr, util._reprcompare

    def is_array(value: object) -> bool:
        return hasattr(type(value), "dtype") and hasattr(type(value), "__len__")

    def explain_others(operator: str, left: object, right: object) -> str | None:
        wanted = not is_array(left) and not is_array(right)
        return explain(operator, left, right) if explain and wanted else None

    # Other operands are formatted as usual, since a test may catch an assert and read its message.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rewrite, "_saferepr", lambda x: "array" if is_array(x) else show(x))
        patch.setattr(util, "_reprcompare", explain_others)
        for name in names:
            patch.setitem(vars(item), name, lambda *args, **kwargs: "")
        yield


class Hooks:
    """An item's hook relay, with some plugins left out and some calls redirected."""

    def __init__(self, item: Any, without: Collection[object]) -> None:
        manager = item.config.pluginmanager
        foreign = manager._conftest_plugins.difference(manager._getconftestmodules(item.path))
        removed = {*foreign, *without}
        self._hooks = FSHookProxy(manager, removed) if removed else item.config.hook

    def __getattr__(self, name: str) -> Any:
        caller = vars(self)[name] = getattr(self._hooks, name)
        return caller


@contextlib.contextmanager
def diverted(item: Any, hooks: Hooks) -> Iterator[None]:
    """Make `hooks` the item's `ihook`, through which subtests report."""
    session, real = item.session, item.session.gethookproxy
    session.gethookproxy = lambda path: hooks if path == item.path else real(path)
    try:
        yield
    finally:
        del session.gethookproxy


def has_plain_reports(item: Any, hooks: Any) -> bool:
    """Return True if only known plugins can modify the item's reports."""
    makers = {each.function.__module__ for each in hooks.pytest_runtest_makereport.get_hookimpls()}
    known = {f"_pytest.{name}" for name in ("runner", "skipping", "tmpdir", "unittest")}
    return type(item) is pytest.Function and makers <= known


def passes_plainly(item: Any) -> bool:
    """Whether the report of a phase that did not raise would only say that it passed."""
    return not (item.stash.get(skipping.xfailed_key, None) or "tmp_path" in fixtures_in_use(item))


def take_failed_subtests(item: Any) -> Callable[[], object]:
    """Reset and return pytest 9's count of the item's failed subtests."""
    module = sys.modules.get("_pytest.subtests")
    counts = item.config.stash.get(module.failed_subtests_key, {}) if module else {}
    key = getattr(item, "id", item.nodeid)
    count = counts.pop(key, 0)
    return lambda: count and counts.update({key: count})


def mark(name: str) -> pytest.MarkDecorator:
    """Make a mark. `pytest.mark.<name>` would warn, since ours is not yet registered."""
    return pytest.MarkDecorator(pytest.Mark(name, (), {}, _ispytest=True), _ispytest=True)


def fixtures_in_use(item: Any) -> Mapping[str, Any]:
    """Return the definition of each fixture that this run has asked for, by name."""
    return getattr(getattr(item, "_request", None), "_fixture_defs", {})


def own_tmp_path(item: Any) -> Path | None:
    """Return this run's `tmp_path`, if it is pytest's. A suite may give the name to its own."""
    definition = fixtures_in_use(item).get("tmp_path")
    if definition is None or getattr(definition.func, "__module__", "") != "_pytest.tmpdir":
        return None
    folder: Path | None = definition.cached_result and definition.cached_result[0]
    return folder


def wrap_test(item: Any, wrap: Callable[[Any], Any]) -> Callable[[], None]:
    """Until the result is called, the item runs `wrap(test)` in place of its test."""
    instance = item.instance  # first, since pytest 8.0 takes it from `obj`
    test = item.obj
    item.obj = wrap(test)
    if hasattr(instance, "asyncSetUp"):  # unittest looks an async test up on the instance
        setattr(instance, item.name, item.obj)
    return lambda: setattr(item, "obj", test)


def skip_reason(report: Any) -> str:
    where_and_why = report.longrepr if isinstance(report.longrepr, tuple) else ("", 0, "")
    return str(where_and_why[2]).removeprefix("Skipped: ") or "no reason was given"


def wider_fixtures(item: Any) -> dict[str, object]:
    """Return the values of the item's shared fixtures, except for pytest's own."""
    return {
        name: each.cached_result[0]
        for name, each in fixtures_in_use(item).items()
        if each.scope != "function" and each.cached_result
        if not getattr(each.func, "__module__", "").startswith("_pytest")
    }


def pass_on_operands(
    operands: Callable[[Any], Mapping[Any, str]], take: Callable[[object, str], None]
) -> Callable[[], Any]:
    """Until undone, rewritten asserts call `take(value, text)` for each of `operands(statement)`.

    Their messages stay as they are, and their bytecode is cached apart.
    """
    rewriter: Any = rewrite.AssertionRewriter
    real_visit, wanted = rewriter.visit, dict[Any, str]()

    def visit(self: Any, node: ast.AST) -> Any:
        if isinstance(node, ast.Assert):
            wanted.clear()
            wanted.update(operands(node))
        result = real_visit(self, node)
        if (text := wanted.pop(node, None)) and isinstance(result[0], ast.Name):
            operand, name = ast.Name(result[0].id, ast.Load()), ast.Constant("_gpudet_take")
            call = self.helper(name.value, operand, ast.Constant(text))
            # A function that was pickled by value may run in a process without the plugin.
            has_it = ast.Call(self.builtin("hasattr"), [call.func.value, name], [])
            self.statements.append(ast.If(has_it, [ast.Expr(call)], []))
        return result

    vars(rewrite)["_gpudet_take"] = take  # never removed, since rewritten modules keep calling it
    return together(replace(rewriter, "visit", visit), _cache_apart("gpudet3"))


def _cache_apart(tag: str) -> Callable[[], Any]:
    tail = rewrite.PYC_TAIL.replace(rewrite.PYTEST_TAG, f"{rewrite.PYTEST_TAG}-{tag}")
    return replace(rewrite, "PYC_TAIL", tail)


def unittest_failure(item: pytest.Item) -> BaseException | None:
    """Return what a unittest method has just raised, which pytest stores instead of propagating."""
    return next((each.value for each in getattr(item, "_excinfo", None) or ()), None)


def around_rewriting(
    change: Callable[[ast.Module, Callable[[], None]], object],
) -> Callable[[], Any]:
    """Until undone, pytest calls `change(tree, rewrite)` to rewrite the asserts of a user's module.

    The bytecode is cached apart.
    """
    real = rewrite.rewrite_asserts

    def rewrite_asserts(tree: ast.Module, *args: Any, **kwargs: Any) -> None:
        change(tree, lambda: real(tree, *args, **kwargs))

    return together(replace(rewrite, "rewrite_asserts", rewrite_asserts), _cache_apart("margins1"))
