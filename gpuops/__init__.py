"""Dropout, sums and recurrent networks that give the same bits on every GPU and in NumPy.

PYTEST_DONT_REWRITE
"""

from gpuops._dropout import dropout, dropout_vjp
from gpuops._generator import Generator, default_generator, seed
from gpuops._rnn.network import GRU, LSTM, RNN
from gpuops._sums import cumsum, index_add

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Generator",
    "cumsum",
    "default_generator",
    "dropout",
    "dropout_vjp",
    "index_add",
    "seed",
]
