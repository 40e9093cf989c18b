"""Parse PTX into variables, functions and instructions."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..errors import Unsupported

_NAME = r"[\w$%]+"
_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|b?f16|f32|f64")
_IGNORED = re.compile(r"//.*|/\*.*?\*/|^\s*\.(version|target|address_size|file|loc)\b.*", re.M)
_VARIABLE = re.compile(
    rf"\.(?P<space>global|const|shared|local|param)\s+(\.attribute\S+\s+)?(\.align\s+\d+\s+)?"
    rf"\.(?P<type>\w+)\s+(\.ptr\s+(\.\w+\s+)?(\.align\s+\d+\s+)?)?(?P<name>{_NAME})"
    r"(\[(?P<count>\d*)\])?(\s*=(?P<values>[^;]*))?"
)
_FUNCTION = re.compile(
    rf"\.(entry|func)\s*(?P<results>\([^)]*\))?\s*(?P<name>{_NAME})\s*"
    r"(?P<parameters>\([^)]*\))?(?P<directives>[^{;]*)\{"
)
_PREFIX = re.compile(rf"\s*([{{}}]|(?P<label>{_NAME}):(?!:))")
_INSTRUCTION = re.compile(r"(@(?P<guard>\S+)\s+)?(?P<name>[\w.:]+)(?P<operands>.*)")


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int  # 0 for dynamic shared memory
    initial: bytes = b""


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Instruction:
    name: str  # such as "cvt.rn.f16.f32"
    operands: list[str]
    guard: str | None

    @property
    def opcode(self) -> str:
        return self.name.split(".")[0]

    @property
    def types(self) -> list[str]:
        return [part for part in self.name.split(".")[1:] if _TYPE.fullmatch(part)]

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def modifiers(self) -> list[str]:
        return [part for part in self.name.split(".")[1:] if not _TYPE.fullmatch(part)]


@dataclass(kw_only=True)
class Block:
    variables: list[Variable] = field(default_factory=list)
    registers: set[str] = field(default_factory=set)
    body: list[Instruction | Label] = field(default_factory=list)

    def absorb(self, inner: "Block", suffix: str) -> None:
        """Its own names get the suffix, since those of inline assembly may shadow ours."""
        own = inner.registers | {each.name for each in inner.variables}
        own |= {each.name for each in inner.body if isinstance(each, Label)}

        def rename(text: str) -> str:
            return re.sub(rf"\.?{_NAME}", lambda word: word[0] + suffix * (word[0] in own), text)

        self.registers.update(map(rename, inner.registers))
        self.variables += (replace(each, name=rename(each.name)) for each in inner.variables)
        for each in inner.body:
            if isinstance(each, Label):
                self.body.append(Label(rename(each.name)))
            else:
                operands, guard = (
                    list(map(rename, each.operands)),
                    each.guard and rename(each.guard),
                )
                self.body.append(Instruction(each.name, operands, guard))


@dataclass
class Function(Block):
    name: str
    parameters: list[Variable]  # results first
    max_threads: int = 1024


@dataclass(frozen=True)
class Module:
    variables: dict[str, Variable]
    functions: dict[str, Function]

    def globals(self) -> tuple[dict[str, int], bytes]:
        """The offset of each variable in device memory, and that memory's first contents."""
        offsets, image = {}, b""
        for each in self.variables.values():
            if each.space != "shared":
                offsets[each.name] = len(image)
                image += each.initial.ljust(padded(each.size), b"\0")
        return offsets, image


def parse(ptx: str) -> Module:
    rest = _IGNORED.sub("", ptx)
    outside, functions = "", {}
    while match := _FUNCTION.search(rest):
        end = _closing_brace(rest, match.end())
        functions[match["name"]] = _function(match, rest[match.end() : end])
        outside, rest = outside + rest[: match.start()], rest[end + 1 :]
    variables = (each for each in _variables(outside + rest) if each.space != "param")
    return Module({each.name: each for each in variables}, functions)


def width(type_: str) -> int:
    """In bits."""
    return 8 if type_ == "pred" else int(type_.lstrip("bfsu"))


def padded(size: int) -> int:
    """No access needs more than 16-byte alignment."""
    return -(-size // 16) * 16


def items(text: str) -> list[str]:
    """Split at the commas that are not in braces or parentheses."""
    parts = re.findall(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+", text)
    return [part.strip() for part in parts if part.strip()]


def literal(text: str) -> int | None:
    """The bits of a number. Floats are written as bits already: 0f3F800000."""
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0) % 2**64
    return None


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise Unsupported("PTX with an unclosed brace")


def _variables(text: str) -> Iterator[Variable]:
    for match in _VARIABLE.finditer(text):
        size = width(match["type"]) // 8
        initial = b""
        for value in items((match["values"] or "").strip(" {}\n")):
            if (bits := literal(value)) is None:
                raise Unsupported(f"the initializer `{value}` of {match['name']}")
            initial += bits.to_bytes(8, "little")[:size]
        count = 1 if match["count"] is None else int(match["count"] or 0)
        yield Variable(match["space"], match["name"], size * count, initial)


def _function(header: re.Match[str], body: str) -> Function:
    parameters = _variables(f"{header['results']} {header['parameters']}")
    function = Function(header["name"], list(parameters))
    if bound := re.search(r"\.maxntid\s+(\d+)", header["directives"]):
        function.max_threads = int(bound[1])
    blocks: list[Block] = [function]
    numbers = itertools.count()
    for statement in body.split(";"):
        while prefix := _PREFIX.match(statement):
            if prefix["label"]:
                blocks[-1].body.append(Label(prefix["label"]))
            elif prefix[1] == "{":
                blocks.append(Block())
            else:
                inner = blocks.pop()
                blocks[-1].absorb(inner, suffix=f"${next(numbers)}")
            statement = statement[prefix.end() :]
        _add(blocks[-1], " ".join(statement.split()))
    return function


def _add(block: Block, statement: str) -> None:
    if declared := re.fullmatch(r"\.reg ?\.\w+ (.*)", statement):
        block.registers.update(_registers(declared[1]))
    elif statement.startswith("."):
        block.variables += _variables(statement)
    elif match := _INSTRUCTION.fullmatch(statement):
        block.body.append(Instruction(match["name"], items(match["operands"]), match["guard"]))
    elif statement:
        raise Unsupported(f"the PTX statement `{statement}`")


def _registers(names: str) -> Iterator[str]:
    for name in items(names):
        if family := re.fullmatch(r"(.+)<(\d+)>", name):
            yield from (f"{family[1]}{index}" for index in range(int(family[2])))
        else:
            yield name
