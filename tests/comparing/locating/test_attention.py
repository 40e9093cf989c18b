"""A cache whose attention is other code than the reference's. The line to blame is marked."""

import pytest

from tests.comparing.support import AGREES, mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional

with torch.random.fork_rng():
    torch.manual_seed(0)
    X, WEIGHTS = torch.randn(2, 2, 9, 16).bfloat16(), torch.randn(3, 16, 16).bfloat16() / 4


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def eager(q, k, v, mask):
    scores = (q @ k.mT / 4).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v


def projected(x):
    return [x @ each for each in WEIGHTS]


def whole(attend):
    return attend(*projected(X), torch.ones(9, 9, dtype=torch.bool).tril())


def cached(attend, fault):
    (keys, values), outputs = torch.zeros(2, 2, 2, 12, 16).bfloat16(), []
    for start, end in (0, 6), (6, 7), (7, 8), (8, 9):
        q, k, v = projected(X[:, :, start:end])
        positions, is_late = torch.arange(start, end), start > 6
        keys.index_copy_(2, positions - int(is_late and fault == "key"), k)  # key
        values.index_copy_(2, positions + int(is_late and fault == "value"), v)  # value
        mask = torch.arange(12) <= positions[:, None] - int(is_late and fault == "mask")  # mask
        outputs.append(attend(q, keys, values, mask))
    return torch.cat(outputs, 2)


SENTENCES = {
    "key": "to 8 keys in each run. It lacks 1 of the keys that it needs, or has them wrong.",
    "value": "attends to 8 keys in each run. It is given other values for 1 of them.",
    "mask": "to 7 keys here, and to 8 in the other run. A mask hides 1 of the keys that it needs.",
}


@pytest.mark.parametrize("reference", [fused, eager])
@pytest.mark.parametrize("attend", [fused, eager])
@pytest.mark.parametrize("fault", [None, *SENTENCES])
def test_the_keys_that_a_query_sees_tell_a_mask_from_a_cache(reference, attend, fault):
    found = parting(lambda: whole(reference), lambda: cached(attend, fault))
    if fault is None:
        assert found.verdict in AGREES
    else:
        assert (mark(found), found.index) == (fault, (0, 0, 7))
        assert found.remarks[-1].endswith(SENTENCES[fault])


def test_documents_of_one_length_that_attend_to_each_other_get_the_line_of_their_mask():
    def packed():
        mask = torch.ones(18, 18, dtype=torch.bool).tril()  # mask
        return torch.cat(fused(*projected(torch.cat([*X], 1)[None]), mask).chunk(2, 2))

    found = parting(lambda: whole(fused), packed)
    assert mark(found) == "mask"
    assert found.remarks[-1].endswith("in the other run. No mask hides the others.")


def test_a_query_that_sees_only_the_first_key_is_not_blamed_on_a_later_line():
    def attend(q, k, v):
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # causal
        return q + mixed @ WEIGHTS[0]

    def decoded():
        q, k, v = projected(X)
        steps = (0, 8), (8, 9)
        return torch.cat([attend(q[:, :, a:b], k[:, :, :b], v[:, :, :b]) for a, b in steps], 2)

    found = parting(lambda: attend(*projected(X)), decoded)
    assert mark(found) == "causal"
    assert found.remarks[-1].endswith("`is_causal` hides 8 of the keys that it needs.")


def test_a_right_mask_that_only_one_run_has_is_not_blamed_for_a_wrong_scale():
    def scaled(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.26)  # scale

    def causal():
        return F.scaled_dot_product_attention(*projected(X), is_causal=True, scale=0.25)

    found = parting(causal, lambda: cached(scaled, None))
    assert mark(found) == "scale"
    assert "`scale` is 0.26, and was 0.25" in found.why


def test_a_mask_that_is_viewed_wrongly_lists_that_line():
    is_real = torch.arange(9) < torch.tensor([[9], [6]])

    def padded():
        mask = torch.arange(9) < is_real.sum(1, keepdim=True)
        mask = mask[:1, None, None]
        return fused(*projected(X), mask).transpose(1, 2)[is_real]

    def alone():
        samples = X[:1], X[1:, :, :6]
        return torch.cat([fused(*projected(x), None)[0].transpose(0, 1) for x in samples])

    [view] = parting(alone, padded).views
    assert view.endswith(f":{padded.__code__.co_firstlineno + 2}")


def test_an_input_is_named_though_all_three_are_views_of_one_array():
    q, k, v = torch.stack(projected(X))

    def windowed():
        last = fused(q[:, :, 8:], k[:, :, 1:], v[:, :, 1:], None)
        first = fused(q[:, :, :8], k[:, :, :8], v[:, :, :8], torch.ones(8, 8).tril().bool())
        return torch.cat([first, last], 2)

    found = parting(lambda: fused(q, k, v, torch.ones(9, 9).tril().bool()), windowed)
    assert found.why == "the likeliest cause is its input `key`"
    assert [each.rpartition(":")[2] for each in found.views] == [
        str(windowed.__code__.co_firstlineno + 1)
    ]


def test_keys_that_are_scaled_in_place_of_the_scores_are_not_called_missing():
    def scaled(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k / 4, v, mask, scale=1)

    found = parting(lambda: whole(fused), lambda: cached(scaled, "mask"))
    assert found.verdict == "differs"
    assert not any("It lacks" in each for each in found.remarks)
