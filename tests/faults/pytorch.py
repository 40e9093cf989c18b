"""Faults in real PyTorch code."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.faults import fault

_layers = {False: torch.nn.LazyLinear(4), True: torch.nn.Linear(8, 4)}
torch.nn.init.ones_(_layers[True].weight)
torch.nn.init.ones_(_layers[True].bias)


@fault("first-run")
def test_a_lazy_layer(fixed):
    return torch.nn.functional.dropout(_layers[fixed](torch.ones(16, 8)))  # culprit


@fault("uninitialized-memory")
def test_a_parameter_that_is_never_initialized(fixed):
    bias = torch.zeros(1000) if fixed else torch.empty(1000)  # culprit
    return bias + 1


@fault("thread-count")
def test_a_parallel_sum(fixed):
    x = torch.randn(8, 200_000)
    sums = [row.numpy().sum() if fixed else row.sum() for row in x]  # culprit
    return np.float32(sums)


@fault("unseeded-entropy")
def test_a_helper_that_reseeds_torch(fixed):
    torch.manual_seed(0) if fixed else torch.seed()  # culprit
    return torch.rand(4)


@fault("unseeded-entropy")
def test_a_generator_that_seeds_itself(fixed):
    generator = torch.Generator()
    generator.manual_seed(0) if fixed else generator.seed()  # culprit
    return torch.rand(4, generator=generator)


@fault("unseeded-entropy")
def test_one_that_does_so_in_a_thread(fixed):
    def noise():
        generator = torch.Generator()
        generator.manual_seed(0) if fixed else generator.seed()  # culprit
        return torch.rand(4, generator=generator)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(noise).result()
