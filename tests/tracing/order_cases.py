"""Ways to take an order from a set. Run as a script, it writes a trace of each to a file.

Each case marks the line to blame with its name.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from pytest_gpudet import record
from pytest_gpudet._conditions.conditions import Conditions
from pytest_gpudet._diagnosis.locate import traced
from pytest_gpudet._runs.scope import trial_scope

WORDS = [f"word{n % 23}" for n in range(40)]
MANY = [f"word{n}" for n in range(3000)]
CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def loop():
    index = {}
    for word in set(WORDS):  # loop
        index[word] = len(index)
    ids = []
    for word in WORDS:
        ids.append(index[word])
    return np.array(ids)


@case
def kept_in_a_variable():
    distinct = {word.lower() for word in WORDS}
    size = len(distinct)
    index = {word: n for n, word in enumerate(distinct)}  # kept_in_a_variable
    return np.array([index[word] for word in WORDS]) / size


class Vocabulary:
    def __init__(self, words):
        self.words = list(set(words))  # attribute large
        self.index = dict(zip(self.words, range(len(self.words)), strict=True))

    def encode(self, words):
        return [self.index[word] for word in words]


@case
def attribute():
    vocabulary = Vocabulary(WORDS)
    ids = vocabulary.encode(WORDS)
    return np.eye(23)[ids]


@case
def large():
    return np.array(Vocabulary(MANY).encode(MANY[:50]))


def position(words, word):
    found = words.index(word)
    return np.full(3, found)


@case
def argument():
    return position([*{*WORDS}], "word3")  # argument


@case
def after_a_harmless_loop():
    lengths = {}
    for word in set(WORDS):
        lengths[word] = float(word[4:])
    in_order = sorted(set(WORDS))
    values = [lengths[word] for word in set(in_order)]  # after_a_harmless_loop
    return np.array(values)


@case
def through_a_dict():
    lengths = {}
    for word in set(WORDS):  # through_a_dict
        lengths[word] = float(word[4:])
    values = list(lengths.values())
    return np.array(values)


@case
def draws_in_turn():
    rng, weights = np.random.default_rng(0), {}
    for name in set(WORDS) - {"word0"}:  # draws_in_turn
        weights[name] = rng.normal(size=3)
    return np.stack([weights[name] for name in sorted(weights)])


@case
def summed():
    total, sizes = 0.0, {word: 10.0 ** (n - 11) / 7 * (-1) ** n for n, word in enumerate(WORDS)}
    for word in frozenset(sizes):  # summed
        total = total * 1.01 + sizes[word]
    total /= len(sizes)
    return np.float64(total) * np.ones(2)


@case
def keys_in_common():
    one, other = dict.fromkeys(WORDS), dict.fromkeys(WORDS[:20])
    common = one.keys() & other.keys()
    names = list(common)  # keys_in_common
    return np.array([WORDS.index(name) for name in names])


@case
def rebound(names=tuple(WORDS)):
    names = list(dict.fromkeys(set(names)))  # rebound
    names = names[:5]
    return np.array([WORDS.index(name) for name in names])


class Layer:
    def __init__(self, scale):
        self.scale = scale

    def __hash__(self):
        return hash(str(self.scale))  # as `id` would, but sure to differ between the two processes


@case
def addresses():
    layers = {Layer(n + 1.5) for n in range(20)}
    x = 1.0
    for layer in layers:  # addresses
        x = x * layer.scale + 1
    return np.array([x])


if __name__ == "__main__":
    traces = {}
    for function in CASES:
        with trial_scope(traced(Conditions(0), 1e9)) as (trial, _):
            record("result", function())
        traces[function.__name__] = trial.observed.trace
    Path(sys.argv[1]).write_bytes(pickle.dumps(traces))
