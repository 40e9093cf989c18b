"""gpuops for PyTorch tensors on the CPU or a GPU, with autograd."""

from gpuops.torch._dropout import Dropout, dropout
from gpuops.torch._enforce import enforce
from gpuops.torch._rnn import GRU, LSTM, RNN
from gpuops.torch._sums import cumsum, index_add

__all__ = ["GRU", "LSTM", "RNN", "Dropout", "cumsum", "dropout", "enforce", "index_add"]
