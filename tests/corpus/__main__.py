"""Grade `assert_equivalent` on the corpus: `python -m tests.corpus`."""

import argparse
import textwrap
from fnmatch import fnmatch

from tests.corpus import pairs, scoring

_HALVES = "seen", "retired", "studied", "unseen", "pieces", "unseen_pieces"
_GRADES = "false pass", "false alarm", "undecided", "crash"
_LINES = "right line", "missing line", "nearby line", "wrong line"


def _show(result, in_full):
    case, pair = result.case, result.pair
    truth = f"size {pair.size:.1e}, errors {pair.errors[0]:.1e} and {pair.errors[1]:.1e}"
    where = result.parting.get("where") or ""
    if result.has_wrong_index:
        where += f" index {result.parting.get('index')}, not {pair.index}"
    print(f"{result.grade:<12} {case.id} {case.kind} {'/'.join(pair.precisions)}: {truth} {where}")
    if in_full:
        lines = [pair.description, result.message or str(result.parting)]
        if fault := case.fault:
            lines.insert(1, f"The fault is at {fault.file}:{fault.lines[0]}, or /{fault.at}/.")
        print(textwrap.indent("\n".join(lines), "    "), end="\n\n")


def _summarize(title, results):
    counts = scoring.tally(results)
    print(f"\n{title}: {counts['sound']} sound and {counts['faulty']} faulty pairs")
    for grades in _GRADES, _LINES, ("peer false pass", "peer false alarm"):
        print("  " + ", ".join(f"{grade} {counts[grade]}" for grade in grades))
    in_function = counts["right line"] + counts["nearby line"]
    print(f"  {in_function} lines in the right function; {counts['hedged']} wrong lines are hedged")
    if indices := counts["right index"] + counts["wrong index"]:
        print(f"  {counts['right index']} right indices of {indices}")
    print(f"  {counts['small']} faults move the results by under {scoring.SMALL:.1%}")
    changes = f"{counts['promised']} changes over {scoring.SMALLEST:g} that have exact values"
    print(f"  {counts['promised false pass']} false passes of the {changes}")
    print(f"  {sum(result.seconds for result in results):.0f} s of CPU in assert_equivalent")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.corpus", description=__doc__)
    add = parser.add_argument
    add("patterns", nargs="*", help="ids or kinds, such as seen-41, 'decoder.*' or '*.sound'")
    add("--half", choices=_HALVES, default="seen")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="PyTorch's default device")
    add("--first", type=int, metavar="N", help="only the first N pairs of those chosen")
    add("--shard", default="0/1", metavar="K/N", help="only the Kth of N shares, from 0")
    add("--list", action="store_true", help="list the pairs, and run nothing")
    add("-v", "--verbose", action="store_true", help="give the messages of pairs that go wrong")
    arguments = parser.parse_args()
    patterns = arguments.patterns or ["*"]
    cases = [
        case
        for case in pairs.cases(arguments.half)
        if any(fnmatch(name, pattern) for pattern in patterns for name in (case.id, case.kind))
    ][: arguments.first]
    share, shares = map(int, arguments.shard.split("/"))
    # Sound and faulty pairs alternate, so they are dealt two at a time.
    cases = [case for n, case in enumerate(cases) if n // 2 % shares == share]
    if not cases:
        parser.error(f"no pair of the {arguments.half} half matches")
    if arguments.list:
        print("\n".join(f"{case.id} {case.kind}" for case in cases))
        return
    results = scoring.run(cases, arguments.device)
    for result in sorted(results, key=lambda result: (result.grade, result.case.kind)):
        is_named = result.case.id in patterns
        if is_named or result.has_wrong_index or not result.grade.startswith("right"):
            _show(result, is_named or arguments.verbose)
    if not all(each.has_one_precision for each in results):
        _summarize("In one precision", [each for each in results if each.has_one_precision])
    _summarize("In all", results)
    if missing := len(cases) - len(results):
        print(f"  {missing} more pairs could not be drawn on this device")


if __name__ == "__main__":
    main()
