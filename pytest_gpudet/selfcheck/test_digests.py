"""Each op gives the stored bits: in NumPy, and on the leased device."""

from typing import Any

import numpy as np
import pytest

from pytest_gpudet import deterministic
from pytest_gpudet.selfcheck._references import CASES
from pytest_gpudet.selfcheck._support import array_module, check_digests

pytestmark = pytest.mark.parametrize("case", CASES)


@deterministic(devices=0)
def test_numpy_gives_the_reference_bits(gpudet: Any, case: str) -> None:
    check_digests(gpudet, case, CASES[case](np))


@deterministic
def test_the_device_gives_the_reference_bits(gpudet: Any, case: str) -> None:
    check_digests(gpudet, case, CASES[case](array_module(gpudet)))
