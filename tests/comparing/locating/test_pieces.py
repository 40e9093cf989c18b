"""One decoder with its data cut in two ways. The line to blame is marked with its fault's name."""

from functools import partial

import pytest

from pytest_gpudet import assert_equivalent
from pytest_gpudet._comparing.comparison import parting_of
from tests.comparing.support import AGREES, both_ways, graph_of, mark, parting

torch = pytest.importorskip("torch")
F, nn = torch.nn.functional, torch.nn


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, positions, mask, store, scale):
        q, k, v = self.qkv(F.rms_norm(x, [16])).chunk(3, -1)
        waves = (positions[..., None] * torch.linspace(0.1, 1, 16)).cos().to(x.dtype)
        k, v = store(self, k * waves, v * 2)
        mixed = F.scaled_dot_product_attention(q * waves, k, v, mask, scale=scale)  # scale
        return x + self.out(mixed)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(40, 16), nn.ModuleList([Layer(), Layer()])

    def forward(self, ids, positions, mask, store=lambda _, k, v: (k, v), scale=0.25):
        x = self.embedding(ids)
        for layer, own in zip(self.layers, (0.25, scale), strict=True):
            x = layer(x, positions, mask, store, own)
        return x


with torch.random.fork_rng():
    torch.manual_seed(0)
    MODEL = Decoder().bfloat16().requires_grad_(False)
    IDS = torch.randperm(39)[:24].view(2, 12) + 1


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def whole(ids=IDS):
    return MODEL(ids, torch.arange(ids.shape[1]), causal(ids.shape[1]))


def cached(fault=None):
    cache, outputs = {}, []

    def store(layer, k, v):
        keys, values = cache.get(layer, (k[:, :0], v[:, :0]))
        start = int(fault == "evicted" and keys.shape[1] == 10)
        keys = torch.cat([keys[:, start:], k], 1)  # evicted
        cache[layer] = keys, torch.cat([values[:, start:], v], 1)
        return cache[layer]

    for start, end in (0, 9), (9, 10), (10, 11), (11, 12):
        late = int(fault == "positions" and start >= 10)
        positions = torch.arange(start + late, end + late)  # positions
        mask = causal(9) if not start else None
        scale = 0.2525 if fault == "scale" else 0.25
        outputs.append(MODEL(IDS[:, start:end], positions, mask, store, scale))
    return torch.cat(outputs, 1)


@pytest.mark.parametrize(("start", "verdict"), [(9, "undecided"), (30, "differs")])
def test_a_cache_that_was_filled_beforehand_is_not_called_a_fault(start, verdict):
    past = {}
    MODEL(IDS[:, :9], torch.arange(9), causal(9), lambda x, k, v: past.setdefault(x, (k, v)))

    def store(layer, *new):
        return [torch.cat(each, 1) for each in zip(past[layer], new, strict=True)]

    def last():
        return MODEL(IDS[:, 9:10], torch.tensor([start]), None, store)

    for found in both_ways(lambda: whole()[:, 9:10].float(), last):
        assert found.verdict == verdict
        assert ("filled beforehand" in found.doubt) == (verdict == "undecided")


def packed(fault=None):
    index = torch.arange(24)
    mask = causal(24) & (index[:, None] // 12 == index // 12)
    if fault == "leak":
        mask = mask | (index == 11) & (index[:, None] > 14)  # leak
    return MODEL(IDS.view(1, 24), index % 12, mask).view(2, 12, 16)


def padded(width, on_left, fault=None):
    """Its padding differs from that of any other call, and so do the rows that it gives."""
    ids = F.pad(IDS, (width, 0) if on_left else (0, width))
    is_real = ids > 0
    positions = (is_real.cumsum(1) - 1).clamp(min=0)
    mask = causal(12 + width) & is_real[:, None] | torch.eye(12 + width, dtype=torch.bool)
    scale = 0.2525 if fault == "scale" else 0.25
    return MODEL(ids, positions, mask, scale=scale)[is_real].view(2, 12, 16)


@pytest.mark.parametrize(
    "way", [cached, packed, lambda: padded(3, True), lambda: padded(3, False)], ids=range(4)
)
def test_the_same_rows_in_another_batch_agree(way):
    assert {each.verdict for each in both_ways(whole, way)} <= AGREES


@pytest.mark.parametrize(
    ("way", "fault", "index", "name"),
    [
        (cached, "positions", (0, 10), "other"),
        (cached, "evicted", (0, 10), None),
        (packed, "leak", (1, 3), None),
    ],
)
def test_the_input_at_fault_is_traced_to_its_line(way, fault, index, name):
    found = parting(whole, lambda: way(fault))
    assert (found.verdict, mark(found), found.index) == ("differs", fault, index)
    assert found.module == "layers.0 (Layer)"
    assert not found.is_confirmed
    assert name in (None, found.shows_input)


@pytest.mark.parametrize("first", [whole, lambda: padded(3, False), lambda: padded(2, True)])
def test_padding_is_not_blamed_for_a_later_fault(first):
    for found in both_ways(first, lambda: padded(3, True, "scale")):
        assert (found.verdict, found.module) == ("differs", "layers.1 (Layer)")


def test_stored_traces_give_the_layer_and_the_row():
    found = parting_of(graph_of(lambda: cached("positions")), graph_of(whole))
    assert (found.verdict, found.module, found.index) == ("differs", "layers.0 (Layer)", (0, 10))


def test_each_module_shows_which_rows_differ():
    rows = {each.module: each for each in parting(whole, lambda: cached("evicted")).rows}
    assert rows["layers.0.qkv (Linear)"].states == "=" * 24
    assert rows["layers.1 (Layer)"][1:] == ((2, 12), ("=" * 10 + "xx") * 2)


def test_the_message_names_the_input_and_the_token():
    pattern = r"(?s)likeliest cause .*# positions.*first shows.*first row that differs is \[0, 10\]"
    with pytest.raises(AssertionError, match=pattern):
        assert_equivalent(whole, lambda: cached("positions"))


def test_one_number_for_each_token_is_indexed_by_the_token():
    found = parting(lambda: whole().sum(-1), lambda: packed("leak").sum(-1))
    assert found.index == (1, 3)


def test_a_count_that_divides_is_named():
    def loss(parts, is_right=True):
        targets = (IDS % 16).masked_fill(IDS > 30, -100)
        count = (IDS <= 30).sum() if is_right else (IDS > 0).sum()  # count
        pairs = zip(IDS.chunk(parts), targets.chunk(parts), strict=True)
        sums = [
            F.cross_entropy(whole(x).flatten(0, 1), y.flatten(), reduction="sum") for x, y in pairs
        ]
        return sum(sums) / count

    assert parting(lambda: loss(1), lambda: loss(2)).verdict in AGREES
    assert mark(parting(lambda: loss(1), lambda: loss(2, is_right=False))) == "count"


def test_a_plain_test_has_its_comparison_in_the_report(project):
    project.write(
        """
        import numpy as np
        from pytest_gpudet import assert_equivalent

        def test_differs():
            x = np.ones((3, 4))
            assert_equivalent(lambda: x, lambda: x * [[1], [1], [2]])

        def test_fails_otherwise():
            assert False
        """
    )
    tests = project.run().tests.values()
    assert [each["parting"] and each["parting"]["index"] for each in tests] == [[2], None]


def test_complex_rows_are_compared_too():
    x = torch.view_as_complex(torch.randn(6, 4, 2))

    def in_halves():
        first, second = (each.exp() for each in x.chunk(2))
        second[1:] *= 1.01  # halves
        return torch.cat([first, second]).sin()

    found = parting(lambda: x.exp().sin(), in_halves)
    assert (found.verdict, found.index) == ("differs", (4,))


def test_an_input_whose_rows_are_right_is_not_blamed_for_their_wrong_layout():
    x, layer = MODEL.embedding(IDS), MODEL.layers[0]

    def attend(normal, is_mixed=False):
        q, k, v = layer.qkv(normal).view(len(normal), 12, 3, 2, 8).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v)
        heads = heads if is_mixed else heads.transpose(1, 2)
        return layer.out(heads.reshape(normal.shape))  # layout

    def own_norm(x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    found = parting(
        lambda: attend(F.rms_norm(x, [16], eps=1e-5)),
        lambda: torch.cat([attend(own_norm(each), is_mixed=True) for each in x.chunk(2)]),
    )
    assert (found.verdict, mark(found)) == ("differs", "layout")


def test_the_model_is_not_blamed_for_a_wrong_choice_among_its_rows():
    def last_tokens(is_view):
        hidden = whole(F.pad(IDS, (0, 3)))
        return hidden[:, -1] if is_view else hidden[:, -1].clone()  # last

    for is_view in False, True:
        for found in both_ways(lambda: whole()[:, -1], partial(last_tokens, is_view)):
            assert (mark(found), found.module) == ("last", None)
            assert "computes the right rows, and then takes others" in found.why
