"""Replay must not repeat an op that may reach other ranks."""

import pytest

from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._runs.scope import trial_scope

torch = pytest.importorskip("torch")
fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
TwoTensor = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor


def calls_under_replay(namespace):
    calls = []
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define("counted(Tensor x) -> Tensor")
        library.impl("counted", lambda x: calls.append(x) or x + 1, "CPU")
        with trial_scope(Conditions(0).using(replay=True)):
            getattr(torch.ops, namespace).counted(torch.ones(3))
    return len(calls)


@pytest.fixture
def two_ranks():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=fake_pg.FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("namespace", ["symm_mem", "_dtensor", "_c10d_functional_autograd"])
def test_a_collective_runs_once(namespace):
    assert calls_under_replay(namespace) == 1


def test_a_custom_op_is_replayed_only_where_there_is_no_other_rank(request):
    assert calls_under_replay("gpudet_ranks") > 1
    request.getfixturevalue("two_ranks")
    assert calls_under_replay("gpudet_ranks") == 1


def test_an_op_on_a_tensor_subclass_runs_once_among_ranks(two_ranks):
    calls = []

    class Counted(TwoTensor):
        @classmethod
        def __torch_dispatch__(cls, op, *rest):
            calls.append(op)
            return super().__torch_dispatch__(op, *rest)

    x = Counted(torch.ones(3), torch.ones(3))
    with trial_scope(Conditions(0).using(replay=True)):
        x.sum()
    assert calls == [torch.ops.aten.sum.default]
