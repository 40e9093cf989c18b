"""A slice, a transpose or a reshape runs no op, and its line is named all the same."""

import pytest

from pytest_gpudet._patching.callers import source_line
from pytest_gpudet._report.parting import describe
from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
_own = torch.Generator().manual_seed(0)
Q, K, V = torch.randn(3, 2, 4, 6, 8, generator=_own).bfloat16()
X, W = Q[0, 0].clone(), K[0, :, 0].clone()


def marks(found):
    return [source_line(each).partition("# ")[2] for each in found.views]


@pytest.mark.parametrize("learns", [False, True])
def test_another_slice_is_placed_where_it_is_taken(learns):
    layer = torch.nn.Linear(8, 8).bfloat16().requires_grad_(learns)

    def run(start):
        hidden = layer(X).tanh()
        window = hidden[start : start + 4]  # window
        return layer(window)

    found = parting(lambda: run(1), lambda: run(2))
    assert (mark(found), found.op, found.shows.op) == ("window", "aten.slice", "aten.addmm")


def test_a_view_that_both_runs_read_alike_is_not_named():
    def run(activation):
        window = (X @ W.T)[1:5].T
        return activation(window)  # activation

    found = parting(lambda: run(torch.sin), lambda: run(torch.cos))
    assert (mark(found), found.is_confirmed, found.views) == ("activation", True, ())


def test_an_op_is_not_confirmed_while_its_heads_may_be_in_another_order():
    def by_hand():
        keys = K[:, :2].repeat_interleave(2, 1)
        values = V[:, None, :2].expand(2, 2, 2, 6, 8).reshape(Q.shape)  # values
        weights = (Q @ keys.mT * 8**-0.5).softmax(-1)
        return weights @ values

    found = parting(
        lambda: F.scaled_dot_product_attention(Q, K[:, :2], V[:, :2], enable_gqa=True), by_hand
    )
    assert (found.is_confirmed, marks(found)) == (False, ["values"])
    assert "sliced or reshaped, at" in describe(found)


def test_the_slice_that_a_stream_carries_over_is_listed():
    conv, x = torch.nn.Conv1d(6, 6, 3), torch.randn(1, 6, 12)

    def streamed():
        carried, outputs = torch.zeros(1, 6, 2), []
        for chunk in x.split(4, -1):
            joined = torch.cat([carried, chunk], -1)
            outputs.append(conv(joined))
            carried = joined[..., -3:-1]  # carried
        return torch.cat(outputs, -1)

    assert marks(parting(lambda: conv(F.pad(x, (2, 0))), streamed)) == ["carried"]


def test_a_result_that_is_the_wrong_slice_of_a_padded_batch():
    def padded():
        hidden = (F.pad(X, (0, 0, 0, 2)) + 1).tanh() @ W.T
        return hidden[1:7]  # slice

    assert mark(parting(lambda: (X + 1).tanh() @ W.T, padded)) == "slice"


@pytest.mark.parametrize("fault", ["keys", "values"])
def test_a_cache_that_is_rolled_back_wrongly_after_a_rejected_draft(fault):
    tokens, weights = Q.view(-1, 8)[:12], K.view(-1, 8)[:24].chunk(3)

    def attend(x, cache):
        q, k, v = (x @ each for each in weights)
        if cache:
            k, v = torch.cat([cache[0], k]), torch.cat([cache[1], v])  # joins
        cache[:] = k, v
        is_later = torch.ones(len(q), len(k), dtype=torch.bool).triu(len(k) - len(q) + 1)
        return (q @ k.T / 16).masked_fill(is_later, -torch.inf).softmax(-1) @ v

    def speculated():
        cache = []
        first = attend(tokens[:4], cache)
        accepted = attend(tokens[[4, 5, 10, 11]], cache)[:2]
        cache[0] = cache[0][1:7] if fault == "keys" else cache[0][:6]  # keys
        cache[1] = cache[1][1:7] if fault == "values" else cache[1][:6]  # values
        return torch.cat([first, accepted, attend(tokens[6:10], cache)])

    found = parting(lambda: attend(tokens[:10], []), speculated)
    assert (mark(found), marks(found)) == ("joins", [fault])


def test_a_chunk_is_not_blamed_for_the_choice_among_its_parts():
    def run(is_swapped):
        gate, up = (X @ W.T).chunk(2, -1)  # chunk
        return up.sigmoid() * gate if is_swapped else gate.sigmoid() * up  # choice

    found = parting(lambda: run(False), lambda: run(True))
    assert (mark(found), marks(found)) == ("choice", ["chunk"])


def test_a_slice_is_not_blamed_for_computing_only_the_last_rows():
    def last_rows():
        queries = Q[:, :, 4:]
        return F.scaled_dot_product_attention(queries, K, V, is_causal=True)  # causal

    found = parting(
        lambda: F.scaled_dot_product_attention(Q, K, V, is_causal=True)[:, :, 4:], last_rows
    )
    assert mark(found) == "causal"


def test_joining_two_weights_is_not_confirmed_for_the_way_they_are_taken_apart():
    gate, up = W.clone(), V[0, :, 0].clone()

    def fused():
        both = F.linear(X, torch.cat([gate, up]))
        return F.silu(both[:, ::2]) * both[:, 1::2]

    found = parting(lambda: F.silu(F.linear(X, gate)) * F.linear(X, up), fused)
    assert (found.verdict, found.is_confirmed) == ("differs", False)
