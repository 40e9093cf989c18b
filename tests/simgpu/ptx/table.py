"""Which instructions can be translated. A modifier that is not listed is refused, not ignored."""

from collections.abc import Callable
from typing import TypeAlias

from ..errors import Unsupported
from .scope import Scope
from .syntax import Instruction

Rule: TypeAlias = Callable[[Scope, Instruction], str | None]
"""Returns C++ statements, or None for a form of the instruction that it does not know."""

_rules: dict[str, list[tuple[set[str], Rule]]] = {}


def rule(opcodes: str, modifiers: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for opcode in opcodes.split():
            _rules.setdefault(opcode, []).append((set(modifiers.split()), function))
        return function

    return register


def translate_instruction(scope: Scope, instruction: Instruction) -> str:
    for modifiers, function in _rules.get(instruction.opcode, ()):
        if modifiers.issuperset(instruction.modifiers):
            code = function(scope, instruction)
            if code is not None:
                return code
    raise Unsupported(f"the PTX instruction `{instruction.name}`")
