"""Translate the PTX that NVRTC emits to C++."""

from .syntax import Module, parse
from .translate import translate

__all__ = ["Module", "parse", "translate"]
