"""An op that only one run has, in code that both share. Each fault's line has its name."""

import pytest

from pytest_gpudet._comparing.comparison import parting_of
from tests.comparing.support import AGREES, both_ways, graph_of, mark, parting

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(16, 48), nn.LayerNorm(16)
        self.slopes = nn.Parameter(torch.rand(16))

    def forward(self, x, cache, fault):
        q, k, v = self.qkv(x).chunk(3, -1)
        if fault != "norm":
            k = self.norm(k)  # norm
        q = q * 2 * 1.02 if fault == "twice" else q * 2  # twice
        if cache is not None:
            keys, values = cache.get(self, (k[:, :0], v[:, :0]))
            k, v = cache[self] = torch.cat([keys, k], 1), torch.cat([values, v], 1)
        scores = q @ k.mT
        if fault != "scale":
            scores = scores * 0.25  # scale
        bias = self.slopes * (1.1 if fault == "table" else 1.2)  # table
        bias = bias[: k.shape[1]]
        scores = scores - bias if fault == "sign" else scores + bias  # sign
        if fault == "extra":
            scores = scores / 1.01  # extra
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)
        mixed = scores.masked_fill(later, -torch.inf).softmax(-1) @ v
        if fault != "branch":
            x = x + mixed  # branch
        return x.tanh()


with torch.random.fork_rng():
    torch.manual_seed(0)
    PARTS = nn.ModuleList([nn.Embedding(40, 16), nn.Embedding(16, 16), Layer(), Layer()])
    TOKENS, POSITIONS, *LAYERS = PARTS.bfloat16().requires_grad_(False)
    IDS = torch.randperm(39)[:16].view(2, 8) + 1


def model(ids, start=0, cache=None, fault=None):
    positions = torch.arange(start, start + ids.shape[1])  # positions
    x = TOKENS(ids) + POSITIONS(positions)
    for layer in LAYERS:
        x = layer(x, cache, fault)
    return x


def whole(fault=None):
    return model(IDS, fault=fault)


def cached(fault=None):
    cache, pieces = {}, [(0, 5), (5, 6), (6, 7), (7, 8)]
    return torch.cat([model(IDS[:, start:end], start, cache, fault) for start, end in pieces], 1)


def test_the_sound_runs_agree():
    assert {each.verdict for each in both_ways(whole, cached)} <= AGREES


@pytest.mark.parametrize("fault", ["norm", "scale", "sign", "extra", "branch"])
def test_an_op_is_confirmed_by_leaving_it_out(fault):
    for found in both_ways(whole, lambda: cached(fault)):
        assert (mark(found), found.is_confirmed) == (fault, True)


@pytest.mark.parametrize("fault", ["twice", "table"])
def test_the_mask_is_not_blamed_for_a_fault_beside_it(fault):
    assert mark(parting(whole, lambda: cached(fault))) == fault


def test_a_branch_that_is_computed_and_not_used_is_not_blamed():
    found = parting_of(graph_of(whole), graph_of(lambda: whole("branch")))
    assert found.place.op == "aten.add"


def test_padding_is_not_blamed_for_the_positions_that_it_shifts():
    found = parting(whole, lambda: model(F.pad(IDS, (3, 0)))[:, 3:])
    assert (mark(found), found.is_confirmed) == ("positions", False)


def test_an_op_that_only_serves_the_chunks_is_not_confirmed():
    rnn, x = nn.LSTM(6, 8, 2, batch_first=True), torch.randn(2, 12, 6)

    def in_chunks():
        state, outputs = None, []
        for chunk in x.split(4, 1):
            output, (hidden, cell) = rnn(chunk, state)
            state = cell, hidden
            outputs.append(output)
        return torch.cat(outputs, 1)

    found = parting(lambda: rnn(x)[0], in_chunks)
    assert (found.verdict, found.is_confirmed) == ("differs", False)


def test_no_one_line_is_confirmed_by_leaving_out_several():
    levels = torch.randint(16, (8, 8)).float()

    def repacked():
        codes = (levels + 0.5).to(torch.uint8)
        packed = codes[:, ::2] | (codes[:, 1::2] << 4)
        unpacked = torch.cat([packed & 15, packed >> 4], -1)
        return unpacked.float().sin()

    found = parting(levels.sin, repacked)
    assert (found.verdict, found.is_confirmed, len(found.lines) > 1) == ("differs", False, True)
