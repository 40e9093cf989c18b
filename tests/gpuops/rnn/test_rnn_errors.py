import contextlib
import re
import subprocess
import sys

import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_same_bits
from tests.gpuops.networks import each


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


X, H, OUT = ones(5, 6, 3), ones(2, 6, 4), ones(5, 6, 4)


@pytest.fixture
def net():
    return gpuops.LSTM(3, 4, num_layers=2, dropout=0.5)


@contextlib.contextmanager
def refused(error, message):
    with assert_no_draws(), pytest.raises(error, match=re.escape(message)):
        yield


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"input_size": 0}, ValueError, "input_size must be at least 1, got 0"),
        ({"hidden_size": 2.0}, TypeError, "hidden_size must be an integer, got 2.0"),
        ({"num_layers": -1}, ValueError, "num_layers must be at least 1, got -1"),
        ({"nonlinearity": "gru"}, ValueError, """must be "tanh" or "relu", got 'gru'"""),
        ({"bias": None}, TypeError, "bias must be True or False, got None"),
        ({"batch_first": 1}, TypeError, "batch_first must be True or False, got 1"),
        ({"bidirectional": "no"}, TypeError, "bidirectional must be True or False, got 'no'"),
        ({"dropout": 2}, ValueError, "dropout must be from 0 to 1, got 2"),
        ({"dropout": 10**400}, ValueError, "dropout must be from 0 to 1, got 1000"),
        (
            {"hidden_size": 2**62},
            ValueError,
            "hidden_size=4611686018427387904, num_layers=1 is too",
        ),
        ({"hidden_size": 10**7}, ValueError, "is too large for this machine's memory"),
        ({"num_layers": 10**11}, ValueError, "is too large for this machine's memory"),
        ({"dtype": "float16"}, ValueError, "dtype must be float32 or float64, got 'float16'"),
        ({"dtype": "real"}, ValueError, "dtype must be float32 or float64, got 'real'"),
        ({"dtype": None}, ValueError, "dtype must be float32 or float64, got None"),
        ({"device": "gpu"}, ValueError, """device must be "cpu" or "cuda:N", got 'gpu'"""),
        ({"generator": 1}, TypeError, "generator must be a gpuops.Generator or None, got 1"),
    ],
)
def test_a_bad_option_is_refused(wrong, error, message):
    with refused(error, message):
        gpuops.RNN(**{"input_size": 3, "hidden_size": 4, **wrong})


def test_a_size_that_is_too_long_to_print_is_refused():
    """From Python 3.14, `reprlib` has words of its own for such a number."""
    number = "(a number too long to print|<int instance with roughly 5001 digits .*>)"
    with assert_no_draws(), pytest.raises(ValueError, match=f"input_size={number}, hidden"):
        gpuops.RNN(input_size=10**5000, hidden_size=4)


def test_num_layers_may_be_the_third_argument():
    assert [kind(3, 4, 2).num_layers for kind in (gpuops.RNN, gpuops.LSTM, gpuops.GRU)] == [2] * 3


def test_only_an_elman_network_takes_a_nonlinearity():
    with refused(TypeError, "GRU.__init__() got an unexpected keyword argument 'nonlinearity'"):
        gpuops.GRU(3, 4, nonlinearity="relu")


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"x": X.tolist()}, TypeError, "x must be a NumPy or CuPy array, got list"),
        ({"x": ones(5, 6, 2)}, ValueError, "or (steps, 3) for one sequence, got (5, 6, 2)"),
        ({"x": ones(3)}, ValueError, "x must have shape (steps, batch, 3)"),
        ({"x": X.astype(float)}, TypeError, "x must have dtype float32, got float64"),
        ({"state": H}, TypeError, "state must be a pair (h, c), got ndarray"),
        ({"state": (H, H, H)}, TypeError, "state must be a pair (h, c), got a tuple of 3"),
        ({"state": (H, H[:1])}, ValueError, "state's c must have shape (2, 6, 4), got (1, 6, 4)"),
        ({"state": (H.astype(int), H)}, TypeError, "state's h must have dtype float32, got int64"),
        ({"lengths": [5] * 5}, ValueError, "lengths must have shape (6,), one for each sequence"),
        ({"lengths": np.ones((6, 1), int)}, ValueError, "each sequence, got (6, 1)"),
        ({"lengths": [5] * 5 + [6]}, ValueError, "must be from 0 to the 5 steps of x, got 6"),
        ({"lengths": np.full(6, -1)}, ValueError, "must be from 0 to the 5 steps of x, got -1"),
        ({"lengths": [2**64] * 6}, ValueError, "steps of x, got 18446744073709551616"),
        ({"lengths": [2.0] * 6}, TypeError, "a length must be an integer, got 2.0"),
        ({"lengths": ones(6)}, TypeError, "lengths must have an integer dtype, got float32"),
        ({"lengths": 5}, TypeError, "lengths must be a list or an array of integers, got int"),
        ({"training": 1}, TypeError, "training must be True or False, got 1"),
    ],
)
def test_a_bad_argument_is_refused(net, wrong, error, message):
    for call in (net, net.vjp):
        with refused(error, message):
            call(**{"x": X, "training": True, **wrong})


def test_a_gru_refuses_a_pair_of_states():
    net = gpuops.GRU(3, 4, num_layers=2)
    with refused(TypeError, "state must be a NumPy or CuPy array, got tuple"):
        net(X, (H, H))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([X], ValueError, "d_out must have shape (5, 6, 4), got (5, 6, 3)"),
        ([OUT.astype(float)], TypeError, "d_out must have dtype float32, got float64"),
        ([OUT, H], TypeError, "d_state must be a pair (h, c), got ndarray"),
        ([OUT, (H, OUT)], ValueError, "d_state's c must have shape (2, 6, 4), got (5, 6, 4)"),
    ],
)
def test_a_bad_gradient_is_refused_and_backward_still_works(net, given, error, message):
    _, backward = net.vjp(X, training=True)
    before = backward(OUT)
    with refused(error, message):
        backward(*given)
    assert_same_bits(backward(OUT), before)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("bias_hh_l1", None, ValueError, "params has missing bias_hh_l1; expected weight_ih_l0, "),
        ("bias_hh_l2", ones(16), ValueError, "params has unknown 'bias_hh_l2'; expected "),
        ("bias_hh_l1", ones(4), ValueError, "bias_hh_l1 must have shape (16,), got (4,)"),
        ("bias_hh_l1", np.ones(16), TypeError, "bias_hh_l1 must have dtype float32, got float64"),
        ("bias_hh_l1", [1.0] * 16, TypeError, "bias_hh_l1 must be a NumPy or CuPy array, got list"),
    ],
)
def test_a_bad_parameter_is_refused_when_loaded_or_used(net, name, value, error, message):
    before = each(np.copy, net.params)
    params = each(np.zeros_like, net.params) | {name: value}
    if value is None:
        del params[name]
    with refused(error, message):
        net.load_params(params)
    assert_same_bits(net.params, before)
    net.params = params
    with refused(error, message):
        net(X, training=True)


def test_load_params_takes_only_a_mapping(net):
    with refused(TypeError, "params must be a mapping of names to arrays, got list"):
        net.load_params(list(net.params.values()))


def test_a_gpu_without_cupy_says_what_to_install():
    code = "import sys, gpuops; sys.modules['cupy'] = None; gpuops.GRU(1, 1, device='cuda:0')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "cuda:0 needs CuPy: install pytest-gpudet[cuda12] or [cuda13]" in done.stderr
