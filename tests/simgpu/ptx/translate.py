"""Turn one kernel, and the functions that it calls, into a C++ library.

A function becomes a coroutine: at a barrier it returns, and the next call resumes it there.
"""

from ..errors import Unsupported
from . import arithmetic, control, memory  # noqa: F401  (they fill the table)
from .scope import Scope, identifier
from .syntax import Function, Instruction, Label, Module, padded
from .table import translate_instruction


def translate(module: Module, kernel: str) -> str:
    """The source of a library that exports `kernel`, a `Kernel` of launch.h."""
    unit = _Unit(module)
    unit.add(kernel)
    name = identifier(kernel)
    return "\n".join(
        [
            '#include "instructions.h"',
            f"constexpr u64 static_shared = {unit.shared_size};",
            *unit.sources.values(),
            f'extern "C" const Kernel kernel{{{name}, sizeof(Frame{name}), static_shared}};',
        ]
    )


class _Unit:
    def __init__(self, module: Module) -> None:
        self.sources: dict[str, str] = {}  # callees first
        self.shared_size = 0
        self._module = module
        self._variables = dict(module.variables)
        self._globals, _ = module.globals()
        self._shared: dict[str, int] = {}

    def add(self, name: str, callers: tuple[str, ...] = ()) -> None:
        if name in callers:
            raise Unsupported(f"the recursive function {name}")
        if name not in self._module.functions:
            raise Unsupported(f"a call to {name}")
        function = self._module.functions[name]
        self._variables |= {each.name: each for each in function.variables}
        scope = Scope(function, self._address)
        body = [_statement(scope, each) for each in function.body]
        for callee in scope.callees:
            if callee not in self.sources:
                self.add(callee, (*callers, name))
        self.sources[name] = _coroutine(function, scope, body)

    def _address(self, name: str) -> str | None:
        if name in self._globals:
            return f"(c->launch.globals + {self._globals[name]})"
        if name not in self._variables:
            return None
        size = self._variables[name].size
        if size == 0:  # dynamic shared memory follows the static
            return "static_shared"
        if name not in self._shared:
            self._shared[name] = self.shared_size
            self.shared_size += padded(size)
        return f"{self._shared[name]}ull"


def _statement(scope: Scope, statement: Instruction | Label) -> str:
    if isinstance(statement, Label):
        return scope.label(statement.name)
    scope.guarded = statement.guard is not None
    guard = f"if ({scope.bits(statement.guard)}) " if statement.guard else ""
    return f"  {guard}{{ {translate_instruction(scope, statement)} }}"


def _coroutine(function: Function, scope: Scope, body: list[str]) -> str:
    name = identifier(function.name)
    kept = [identifier(each) for each in scope.kept if scope.resumptions]
    local = [each for each in map(identifier, scope.used) if each not in set(kept)]
    return "\n".join(
        [
            f"struct Frame{name} {{",
            "  u32 resume, carry;",
            *(f"  u64 {each};" for each in kept),
            *(f"  alignas(16) char {identifier(n)}[{size}];" for n, size in scope.arrays.items()),
            *(f"  Frame{each} {each};" for each in map(identifier, dict.fromkeys(scope.callees))),
            "};",
            f"static Stop {name}(void* frame, char** p, Context* c) {{",
            f"  auto* const f = static_cast<Frame{name}*>(frame);",
            *(f"  u64& {each} = f->{each};" for each in kept),
            *(f"  u64 {each} = 0;" for each in local),
            *(
                f"  if (f->resume == {n + 1}) goto _resume{n + 1};"
                for n in range(scope.resumptions)
            ),
            *body,
            "  return exited;",
            "}",
        ]
    )
