"""Rules for the instructions that move data."""

from .scope import FLOATS, Scope, integer_type
from .syntax import Instruction, items, width
from .table import rule

_SPACES = "global shared local param const"
# One thread runs at a time and there are no caches, so these change nothing.
_HINTS = "volatile relaxed acquire release acq_rel sc cta gpu gl sys nc ca cg cs lu cv wb wt"
_ATOMIC = {
    "add": "{old} + {0}",
    "min": "{old} < {0} ? {old} : {0}",
    "max": "{old} > {0} ? {old} : {0}",
    "and": "{old} & {0}",
    "or": "{old} | {0}",
    "xor": "{old} ^ {0}",
    "inc": "{old} >= {0} ? 0 : {old} + 1",
    "dec": "{old} == 0 || {old} > {0} ? {0} : {old} - 1",
    "exch": "{0}",
    "cas": "{old} == {0} ? {1} : {old}",
}


def _vector(operand: str) -> list[str]:
    return items(operand.strip("{}"))


def _access(scope: Scope, i: Instruction, address: str, count: int = 1) -> str:
    """Declares `at`, the checked address."""
    space = next((each for each in i.modifiers if each in _SPACES.split()), "generic")
    return f"char* at = in_{space}(c, {scope.address(address)}, {count * width(i.type) // 8});"


@rule("ld ldu", f"{_SPACES} {_HINTS} v2 v4")
def load(scope: Scope, i: Instruction) -> str:
    registers, size = _vector(i.operands[0]), width(i.type) // 8
    return _access(scope, i, i.operands[1], len(registers)) + "".join(
        scope.assign(each, f"load<{integer_type(i.type)}>(at + {index * size})")
        for index, each in enumerate(registers)
    )


@rule("st", f"{_SPACES} {_HINTS} v2 v4")
def store(scope: Scope, i: Instruction) -> str:
    values, size = _vector(i.operands[1]), width(i.type) // 8
    return _access(scope, i, i.operands[0], len(values)) + "".join(
        f"store<{integer_type(i.type)}>(at + {index * size}, {scope.bits(each)});"
        for index, each in enumerate(values)
    )


@rule("atom red", f"global shared {_HINTS} noftz {' '.join(_ATOMIC)}")
def atomic(scope: Scope, i: Instruction) -> str:
    result, address, *operands = i.operands if i.opcode == "atom" else ["_", *i.operands]
    [operation] = _ATOMIC.keys() & i.modifiers
    holder = integer_type(i.type)
    old = f"from_{i.type}(old)" if i.type in FLOATS else "old"
    flush = i.type == "f32" and "shared" not in i.modifiers
    values = [scope.value(each, i.type, flush) for each in operands]
    new = _ATOMIC[operation].format(*values, old=f"flush({old})" if flush else old)
    if i.type in FLOATS:
        new = f"to_{i.type}(flush({new}))" if flush else f"to_{i.type}({new})"
    return (
        f"{_access(scope, i, address)} auto old = load<{holder}>(at); "
        f"store<{holder}>(at, {new}); {scope.assign(result, 'old')}"
    )


@rule("membar fence nanosleep", _HINTS)
def nothing(scope: Scope, i: Instruction) -> str:
    return ""


@rule("cvta", "to global shared local const")
def convert_address(scope: Scope, i: Instruction) -> str:
    """Shared addresses are offsets. All others are the host's, so generic already."""
    address = scope.address(i.operands[1])
    if "shared" in i.modifiers:
        address += " - c->shared.start" if "to" in i.modifiers else " + c->shared.start"
    return scope.assign(i.operands[0], address)


@rule("mov")
def move(scope: Scope, i: Instruction) -> str:
    """Either side may be a vector, whose parts are packed from the low end."""
    targets, sources = map(_vector, i.operands)
    if i.type == "pred":
        return scope.result(targets[0], "pred", scope.bits(sources[0]))
    step = width(i.type) // len(sources)
    parts = (f"u64(u{step}({scope.address(x)})) << {n * step}" for n, x in enumerate(sources))
    whole = f"u64 whole = {' | '.join(parts)};"
    step = width(i.type) // len(targets)
    return whole + "".join(
        scope.assign(each, f"u{step}(whole >> {n * step})") for n, each in enumerate(targets)
    )
