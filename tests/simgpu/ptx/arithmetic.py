"""Rules for the instructions that compute a register from others."""

from .scope import FLOATS, Scope, integer_type
from .syntax import Instruction, width
from .table import rule

# `{f}` is the suffix of the C function for the type. An `.approx` instruction gets the host's
# result, which is within the hardware's error but is not its bits.
_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "min": "minimum({0}, {1})",
    "max": "maximum({0}, {1})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "rcp": "1 / {0}",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "ex2": "__builtin_exp2{f}({0})",
    "lg2": "__builtin_log2{f}({0})",
    "sin": "__builtin_sin{f}({0})",
    "cos": "__builtin_cos{f}({0})",
    "tanh": "__builtin_tanh{f}({0})",
}
_INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "div": "quotient({0}, {1})",
    "rem": "{0} - quotient({0}, {1}) * {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "clz": "leading_zeros({0})",
    "brev": "reverse_bits({0})",
    "bfe": "extract_bits({0}, {1}, {2})",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
    "prmt": "permute_bytes({0}, {1}, {2})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}  # the names for unsigned types
_DIRECTED = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
_TO_WHOLE = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def _sources(scope: Scope, i: Instruction) -> list[str]:
    return [scope.value(each, i.type, "ftz" in i.modifiers) for each in i.operands[1:]]


def _float_result(scope: Scope, i: Instruction, type_: str, value: str) -> str | None:
    for mode in _DIRECTED.keys() & i.modifiers:
        if width(type_) == 16:
            return None
        cast = "float" if type_ == "f32" else "double"
        value = f"rounded({_DIRECTED[mode]}, [=] {{ return {cast}({value}); }})"
    if "sat" in i.modifiers:
        value = f"saturate({value})"
    if "ftz" in i.modifiers and type_ == "f32":
        value = f"flush({value})"
    return scope.result(i.operands[0], type_, value)


@rule(" ".join(_FLOAT), "rn rz rm rp ftz sat approx full")
def float_operation(scope: Scope, i: Instruction) -> str | None:
    if i.type not in FLOATS:
        return None
    value = _FLOAT[i.opcode].format(*_sources(scope, i), f="f" if i.type == "f32" else "")
    return _float_result(scope, i, i.type, value)


@rule(" ".join(_INTEGER))
def integer_operation(scope: Scope, i: Instruction) -> str:
    template = "!{0}" if i.name == "not.pred" else _INTEGER[i.opcode]
    return scope.result(i.operands[0], i.type, template.format(*_sources(scope, i)))


@rule("mul mad", "lo hi wide")
def multiply(scope: Scope, i: Instruction) -> str | None:
    if i.type in FLOATS:
        return None
    result, a, b, *addend = i.operands
    double = f"{i.type[0]}{2 * width(i.type)}"
    value = f"{double}({scope.value(a, i.type)}) * {scope.value(b, i.type)}"
    if "hi" in i.modifiers:
        value = f"({value} >> {width(i.type)})"
    type_ = double if "wide" in i.modifiers else i.type
    value += "".join(f" + {scope.value(each, type_)}" for each in addend)
    return scope.result(result, type_, value)


@rule("add addc sub subc mad madc", "cc lo hi")
def with_carry(scope: Scope, i: Instruction) -> str | None:
    """Long arithmetic, as in the maths library. The carry of a subtraction is its borrow."""
    if i.type[0] != "u" and i.opcode.startswith("mad"):
        return None
    bits = width(i.type)
    terms = [f"u128({scope.value(each, f'u{bits}')})" for each in i.operands[1:]]
    if i.opcode.startswith("mad"):
        terms[:2] = [f"u128(u{bits}({terms[0]} * {terms[1]} >> {bits * ('hi' in i.modifiers)}))"]
    terms += ["f->carry"] * i.opcode.endswith("c")
    code = f"u128 total = {(' - ' if i.opcode.startswith('sub') else ' + ').join(terms)};"
    code += f"f->carry = total >> {bits} & 1;" * ("cc" in i.modifiers)
    return code + scope.result(i.operands[0], i.type, "total")


@rule("shl shr")
def shift(scope: Scope, i: Instruction) -> str:
    result, value, count = i.operands
    function = "shift_left" if i.opcode == "shl" else "shift_right"
    shifted = f"{function}({scope.value(value, i.type)}, {scope.bits(count)})"
    return scope.result(result, i.type, shifted)


@rule("shf", "l r wrap clamp")
def funnel_shift(scope: Scope, i: Instruction) -> str:
    low, high, count = _sources(scope, i)
    count = f"({count} % 32)" if "wrap" in i.modifiers else f"({count} < 32 ? {count} : 32)"
    shift = f"<< {count} >> 32" if "l" in i.modifiers else f">> {count}"
    return scope.result(i.operands[0], i.type, f"(u64({high}) << 32 | {low}) {shift}")


@rule("bfind", "shiftamt")
def find_highest_bit(scope: Scope, i: Instruction) -> str | None:
    if i.type[0] == "s":
        return None
    [value] = _sources(scope, i)
    place = f"{width(i.type) - 1} - " * (not i.modifiers) + f"leading_zeros({value})"
    return scope.result(i.operands[0], "u32", f"{value} ? {place} : -1")


@rule("setp", " ".join(_COMPARISONS) + " equ neu ltu leu gtu geu num nan ftz")
def compare(scope: Scope, i: Instruction) -> str | None:
    if "|" in i.operands[0]:
        return None
    how, (a, b) = i.modifiers[0], _sources(scope, i)
    unordered = f"__builtin_isunordered({a}, {b})"
    if how in ("nan", "num"):
        holds = unordered if how == "nan" else f"!{unordered}"
    else:
        holds = f"{a} {_COMPARISONS[how[:2]]} {b}"
        if i.type in FLOATS:
            holds += f" || {unordered}" if how.endswith("u") else f" && !{unordered}"
    return scope.assign(i.operands[0], holds)


@rule("selp")
def select(scope: Scope, i: Instruction) -> str:
    chosen, other, condition = map(scope.bits, i.operands[1:])
    return scope.assign(i.operands[0], f"{condition} ? {chosen} : {other}")


@rule("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat")
def convert(scope: Scope, i: Instruction) -> str | None:
    target, source = i.types
    [value] = _sources(scope, i)
    for mode in _TO_WHOLE.keys() & i.modifiers:
        value = f"__builtin_{_TO_WHOLE[mode]}({value})"
    if target in FLOATS:
        return _float_result(scope, i, target, value)
    if source in FLOATS:
        value = f"to_integer<{integer_type(target)}>({value})"
    elif "sat" in i.modifiers:
        return None
    return scope.result(i.operands[0], target, value)
