"""Rules for branches, calls, barriers and what the lanes of a warp do together."""

from .scope import Scope, identifier
from .syntax import Instruction, items
from .table import rule

_VOTES = {
    "ballot": "ballot(c, {0}, true)",
    "any": "ballot(c, {0}, true) != 0",
    "all": "ballot(c, {0}, false) == 0",
}


@rule("bra", "uni")
def branch(scope: Scope, i: Instruction) -> str:
    return f"goto {identifier(i.operands[0])};"


@rule("ret", "uni")
def leave(scope: Scope, i: Instruction) -> str:
    return "return exited;"


@rule("trap")
def trap(scope: Scope, i: Instruction) -> str:
    return "require(c, false, trap, 0);"


@rule("call", "uni")
def call(scope: Scope, i: Instruction) -> str:
    [name, *_] = (each for each in i.operands if not each.startswith("("))
    if name == "__assertfail":
        return "require(c, false, failed_assertion, 0);"
    scope.callees.append(name)
    lists = (items(each.strip("()")) for each in i.operands if each.startswith("("))
    arguments = "".join(f"(char*){scope.bits(each)}, " for given in lists for each in given)
    callee = identifier(name)
    number, label = scope.resumption()
    # If the callee waits at a barrier, so does its caller, which calls it again to resume it.
    return (
        f"f->{callee}.resume = 0; {label} char* arguments[] = {{{arguments}nullptr}}; "
        f"if (Stop stop = {callee}(&f->{callee}, arguments, c)) "
        f"{{ f->resume = {number}; return stop; }}"
    )


@rule("bar barrier", "sync warp cta aligned")
def barrier(scope: Scope, i: Instruction) -> str | None:
    if len(i.operands) > 1:  # for some of the block's threads only
        return None
    return scope.wait("at_warp_barrier" if "warp" in i.modifiers else "at_block_barrier")


def _offer(scope: Scope, operand: str) -> str:
    return f"c->offered[c->thread] = {scope.bits(operand)}; {scope.wait('at_warp_barrier')}"


@rule("shfl", "sync up down bfly idx")
def shuffle(scope: Scope, i: Instruction) -> str:
    results, value, lane, control, _ = i.operands
    result, _, in_range = results.partition("|")
    code = _offer(scope, value)
    arguments = f"Shuffle::{i.modifiers[-1]}, {scope.bits(lane)}, {scope.bits(control)}"
    code += f"{{ int lane = source_lane(c, {arguments});"
    code += scope.assign(result, "offered_by(c, lane)") + scope.assign(in_range or "_", "lane >= 0")
    return code + "}" + scope.wait("at_warp_barrier")  # before any lane offers anew


@rule("vote", f"sync {' '.join(_VOTES)}")
def vote(scope: Scope, i: Instruction) -> str:
    result, predicate, members = i.operands
    code = _offer(scope, predicate)
    code += scope.assign(result, _VOTES[i.modifiers[-1]].format(scope.bits(members)))
    return code + scope.wait("at_warp_barrier")
