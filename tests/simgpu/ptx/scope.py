"""The names of one PTX function, as C++ expressions.

The C++ has `c`, the Context; `p`, the parameters; and `f`, the frame that outlives a barrier.
"""

import re
from collections.abc import Callable

from ..errors import Unsupported
from .syntax import Function, literal, width

FLOATS = ("f16", "bf16", "f32", "f64")
_VECTORS = {"tid": "tid", "ctaid": "ctaid", "ntid": "launch.block", "nctaid": "launch.grid"}
_SPECIAL = {
    **{
        f"%{name}.{axis}": f"c->{member}[{index}]"
        for name, member in _VECTORS.items()
        for index, axis in enumerate("xyz")
    },
    "%laneid": "c->thread % 32",
    "%warpid": "c->thread / 32",
    "%clock": "c->clock += 1000",
    "%clock64": "c->clock += 1000",
    "WARP_SZ": "32",
}


def identifier(name: str) -> str:
    return "_" + name.replace("%", "$")


def integer_type(type_: str) -> str:
    """The C++ type that holds the bits of a PTX type."""
    return type_ if type_[0] in "sp" else f"u{width(type_)}"


class Scope:
    def __init__(self, function: Function, outer: Callable[[str], str | None]) -> None:
        """`outer` gives the address of a variable in shared or device memory."""
        self.resumptions = 0
        self.callees: list[str] = []
        self.arrays = {
            each.name: each.size for each in function.variables if each.space != "shared"
        }
        self._function = function
        self._outer = outer
        self._parameters = [each.name for each in function.parameters]
        # A register that is never read before it is written in the same stretch, which nothing
        # can enter halfway, is a C++ local. That halves the time to compile and to run.
        self.kept: dict[str, None] = {}
        self.used: dict[str, None] = {}
        self._written: set[str] = set()
        self.guarded = False

    def bits(self, operand: str) -> str:
        """An operand's value as a u64."""
        if operand.startswith("!"):
            return f"!{self.bits(operand[1:])}"
        if operand in self._function.registers:
            if operand not in self._written:
                self.kept[operand] = None
            self.used[operand] = None
            return identifier(operand)
        if (number := literal(operand)) is not None:
            return f"{number:#x}ull"
        if operand in _SPECIAL:
            return f"u64({_SPECIAL[operand]})"
        if operand in self._parameters:
            return f"u64(p[{self._parameters.index(operand)}])"
        if operand in self.arrays:
            return f"u64(f->{identifier(operand)})"
        if address := self._outer(operand):
            return address
        raise Unsupported(f"the PTX operand `{operand}`")

    def value(self, operand: str, type_: str, flush: bool = False) -> str:
        if type_ not in FLOATS:
            return f"{integer_type(type_)}({self.bits(operand)})"
        number = f"from_{type_}({self.bits(operand)})"
        return f"flush({number})" if flush and type_ == "f32" else number

    def address(self, operand: str) -> str:
        return " + ".join(self.bits(term) for term in re.findall(r"[^\s\[\]+]+", operand))

    def assign(self, register: str, bits: str) -> str:
        if register == "_":
            return ""
        self.used[register] = None
        if not self.guarded:
            self._written.add(register)
        return f"{identifier(register)} = {bits};"

    def result(self, register: str, type_: str, value: str) -> str:
        convert = f"to_{type_}" if type_ in FLOATS else integer_type(type_)
        return self.assign(register, f"{convert}({value})")

    def label(self, name: str) -> str:
        self._written.clear()
        return f"{identifier(name)}:;"

    def resumption(self) -> tuple[int, str]:
        """A new place to resume at: its number, and its label."""
        self.resumptions += 1
        return self.resumptions, self.label(f"resume{self.resumptions}")

    def wait(self, stop: str) -> str:
        number, label = self.resumption()
        return f"f->resume = {number}; return {stop}; {label}"
