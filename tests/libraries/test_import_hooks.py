"""The hooks around imports leave nothing behind."""

import contextlib
import importlib._bootstrap
import itertools

import pytest

from pytest_gpudet._patching.importlib_bootstrap import hook_imports


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_hooks_may_end_in_any_order(order):
    before = importlib._bootstrap._find_and_load
    undos = [hook_imports(contextlib.nullcontext) for _ in order]
    for each in order:
        undos[each]()
    assert importlib._bootstrap._find_and_load is before
