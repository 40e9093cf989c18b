"""The loss of segmentation, and the backward pass of the CTC loss."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpuops._arrays import Array
from gpuops.torch._enforce.tensors import widened

_NONE, _MEAN = 0, 1  # reductions


def is_reduced(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> bool:
    return reduction != _NONE


def nll_loss2d(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    """Take each pixel's loss with PyTorch's kernel, and add them up with `sum`."""
    loss = widened(torch._C._nn.nll_loss2d(x, target, weight, _NONE, ignored)).sum()
    target = target.reshape(-1)
    is_counted = target != ignored
    if weight is None:
        total = is_counted.count_nonzero()
    else:
        weights = widened(weight).reshape(-1).index_select(0, (target * is_counted).long())
        total = weights.where(is_counted, 0).sum()
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def ctc_loss(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    losses: Tensor,
    log_alpha: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """Compute equation 16 of Graves et al. (2006), as PyTorch's kernels do."""
    if isinstance(input_lengths, Tensor):
        input_lengths, target_lengths = input_lengths.tolist(), target_lengths.tolist()
    (steps, batch, classes), states = log_probs.shape, log_alpha.shape[2]
    problem = _Problem(log_probs, targets, input_lengths, target_lengths, blank, states)

    # The probability of each state in each frame. A row has the states of all samples.
    paths = problem.log_beta().add_(log_alpha).add_(losses.view(-1, 1, 1))
    paths = paths.transpose(0, 1).reshape(steps, -1)
    columns = problem.labels().add_(problem.tensor(problem.samples * classes)).view(-1)
    paths.sub_(log_probs.reshape(steps, -1).index_select(1, columns))
    is_padding = problem.tensor((np.arange(states) > 2 * problem.letters).ravel())
    paths.masked_fill_(is_padding, -math.inf).exp_()

    result = log_probs.contiguous().exp()
    result.view(steps, -1).index_add_(1, columns, paths.neg_())
    is_impossible = losses == math.inf
    result.mul_(grad.masked_fill(is_impossible, math.nan).view(batch, 1))
    is_zero = problem.tensor(np.arange(steps)[:, None] >= problem.frames.T)
    if zero_infinity:
        is_zero |= is_impossible
    return result.masked_fill_(is_zero.unsqueeze(2), 0)


class _Problem:
    """A batch for the CTC loss. The lengths are on the host, so indices are worked out there."""

    def __init__(
        self,
        log_probs: Tensor,
        targets: Tensor,
        frames: list[int],
        letters: list[int],
        blank: int,
        states: int,
    ) -> None:
        self._log_probs, self._lengths, self._blank = log_probs, (frames, letters), blank
        self._states = np.arange(states)
        # These have a row for each sample.
        self.frames, self.letters = (np.array(each, np.int64)[:, None] for each in self._lengths)
        self.samples = np.arange(len(frames))[:, None]
        if targets.dim() == 1:
            self._starts = self.letters.cumsum()[:, None] - self.letters
        else:
            self._starts = self.samples * targets.shape[1]
        flat = targets.reshape(-1).to(log_probs.device, torch.int64)
        self._targets = torch.constant_pad_nd(flat, [0, 1], blank)

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._log_probs.device)

    def _letters_at(self, places: Array, are_letters: Array) -> Tensor:
        """Return the labels at these places of each target, and elsewhere the blank."""
        return self._targets[self.tensor(np.where(are_letters, self._starts + places, -1))]

    def labels(self) -> Tensor:
        """Return the label of each state: a blank, the first letter, a blank, and so on."""
        states = self._states
        return self._letters_at(states // 2, (states % 2 == 1) & (states < 2 * self.letters))

    def log_beta(self) -> Tensor:
        """Return the backward variables, which are the forward ones of the reversed problem.

        PyTorch's forward kernel has no atomics.
        """
        (steps, batch, classes), states = self._log_probs.shape, len(self._states)
        places = self.letters - 1 - np.arange(states // 2)
        targets = self._letters_at(places, places >= 0)
        times = np.maximum(self.frames - 1 - np.arange(steps), 0)
        rows = self.tensor((times * batch + self.samples).T.ravel())
        log_probs = self._log_probs.reshape(-1, classes).index_select(0, rows)
        log_probs = log_probs.view(steps, batch, classes)
        found = torch._ctc_loss(log_probs, targets, *self._lengths, self._blank)[1]

        rows = self.tensor((self.samples * steps + times).ravel())
        found = found.view(-1, states).index_select(0, rows).view(batch, steps, states)
        mirrored = self.tensor(np.maximum(2 * self.letters - self._states, 0))
        return found.gather(2, mirrored.unsqueeze(1).expand(found.shape))
