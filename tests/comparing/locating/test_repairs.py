"""A fault within a rewritten formula gets its line only if a change to that line repairs it."""

import functools

import pytest

from tests.comparing.support import mark, parting

torch = pytest.importorskip("torch")
F = torch.nn.functional
_own = torch.Generator().manual_seed(0)
X, W = torch.randn(2, 16, 16, generator=_own)


def distances(fault=None):
    squares = (X[:, None] - W).square().sum(-1)
    if fault == "extra":
        squares = squares + 1e-3  # extra
    half = (squares * (0.251 if fault == "factor" else 0.25)).sqrt()  # factor
    return half + half


@pytest.mark.parametrize("fault", ["extra", "factor"])
def test_leaving_out_or_rescaling_one_op_repairs_it(fault):
    found = parting(lambda: torch.cdist(X, W), lambda: distances(fault))
    assert (found.verdict, mark(found), found.is_confirmed) == ("differs", fault, True)


def test_experiments_find_their_ops_though_the_first_call_fills_a_cache():
    @functools.cache
    def offsets():
        return torch.arange(16.0).sin().square()

    def first():
        hidden = (X + offsets()).tanh()
        return (hidden * 3.0).exp()

    def second():
        hidden = (X + offsets()).tanh()
        doubled = hidden + hidden
        tripled = doubled * 1.6  # factor
        return tripled.neg().exp().reciprocal()

    found = parting(first, second)
    assert (mark(found), found.is_confirmed) == ("factor", True)


def test_no_line_is_named_if_none_repairs_it():
    def formula():
        centred = X - X.mean(0)
        spread = centred.abs().amax(0)
        return centred / spread

    found = parting(lambda: F.batch_norm(X, None, None, training=True), formula)
    assert (found.verdict, found.where, len(found.lines)) == ("differs", None, 2)


def test_a_detach_that_cuts_the_gradient_is_named():
    def gradient(fault=None):
        w = W.clone().requires_grad_()
        state = X @ w
        for _ in range(2):
            shift = state.amax(1, keepdim=True)
            if fault:
                shift = shift.detach()
                state = state.detach()  # detached
            state = (state - shift).softmax(1) @ w
        state.square().sum().backward()
        return w.grad

    found = parting(gradient, lambda: gradient("detached"))
    assert (found.op, mark(found), found.is_confirmed) == ("aten.detach", "detached", True)


def test_a_number_that_makes_an_op_do_nothing_is_still_its_argument():
    def softened(temperature):
        return (X.float() / temperature).softmax(1)  # temperature

    found = parting(lambda: softened(2), lambda: softened(1))
    assert (mark(found), found.op) == ("temperature", "aten.div")


def test_a_repair_counts_though_the_two_formulas_lay_out_their_results_differently():
    def fused():
        padded = F.pad(X, (2, 2))  # padding
        return torch.stft(padded, 4, 2, window=W[0, :4], center=False, return_complex=True).abs().mT

    def by_hand():
        frames = F.pad(X, (2, 2), mode="reflect").unfold(-1, 4, 2)
        spectrum = torch.fft.rfft(frames * W[0, :4])
        return (spectrum.real.square() + spectrum.imag.square()).sqrt()

    assert mark(parting(by_hand, fused)) == "padding"


def test_a_gradient_that_comes_out_as_zeros_is_placed_where_it_is_made():
    def gradient(is_one_sided):
        w = W.clone().requires_grad_()
        lengths = (X @ w).norm(dim=1)
        excess = (lengths - 99).relu() if is_one_sided else lengths - 99  # excess
        return torch.autograd.grad(excess.square().mean(), w)

    assert mark(parting(lambda: gradient(False), lambda: gradient(True))) == "excess"


def test_no_line_is_confirmed_if_scaling_either_of_two_repairs_it():
    def step(correction):
        second = (X + X).square() / correction
        return W / (second.sqrt() + 1e-9)

    found = parting(lambda: W * X.abs().reciprocal(), lambda: step(2.0))
    assert (found.verdict, found.is_confirmed) == ("differs", False)


def test_a_formula_that_differs_in_every_step_is_placed_in_the_first():
    def train(**settings):
        weight = torch.nn.Parameter(W.clone())
        weight.grad, optimizer = X, torch.optim.AdamW([weight], **settings)
        for _ in range(3):
            optimizer.step()
        return weight

    found = parting(lambda: train(weight_decay=0.1), lambda: train(weight_decay=0, foreach=True))
    assert (found.verdict, found.step) == ("differs", 0)


def test_a_rewritten_formula_is_blamed_where_it_goes_on_without_an_op():
    def reference():
        return X.sum(1) + 0.01 * X.logsumexp(1).square()

    def rewritten():
        total = X.exp().sum(1).log()
        penalty = total / 100  # lacks
        return torch.stack([X.sum(1), penalty]).sum(0)

    found = parting(reference, rewritten)
    assert (mark(found), found.op) == ("lacks", "aten.pow")
