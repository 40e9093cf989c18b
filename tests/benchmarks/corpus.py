"""How often a comparison is wrong on the unseen half of our own corpus (tests/corpus)."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from tests.benchmarks.row import Row


def rows(root: Path) -> Iterator[Row]:
    if not all(map(find_spec, ("torch", "jax", "transformers"))):
        yield Row("corpus", "", None, 0, "needs PyTorch, JAX and transformers")
        return
    from tests.corpus import pairs, scoring

    results = scoring.run(pairs.cases("unseen"))
    counts = scoring.tally(results)
    counts["wrong line"] += counts["nearby line"]
    for grade, among, beside, target in (
        ("promised false pass", "promised", "exact changes over 1e-5", 0),
        ("false pass", "faulty", "faulty pairs", 0.01),
        ("false alarm", "sound", "sound pairs", 0.005),
        ("undecided", "all", "all pairs", 0.01),
        ("crash", "all", "all pairs", 0),
        ("right line", "faulty", "faulty pairs", 0.9),
        ("missing line", "faulty", "faulty pairs", 0.1),
        ("wrong line", "faulty", "faulty pairs", 0.01),
    ):
        count, total = counts[grade], counts[among]
        work, detail = f"corpus: {grade.removeprefix('promised ')}", f"{count} of {total}"
        yield Row(work, beside, count / total, target, detail, at_least=grade == "right line")
    # same() takes the first side's error as its allowance, so two precisions are unfair to it.
    counts = scoring.tally([each for each in results if each.has_one_precision])
    ours = sum(counts[grade] for grade in ("false pass", "false alarm", "undecided", "crash"))
    passes, alarms = counts["peer false pass"], counts["peer false alarm"]
    detail = f"{ours}, {passes} false passes and {alarms} false alarms, of {counts['all']}"
    work = "corpus: wrong verdicts in one precision"
    yield Row(work, "PyTorch's same()", ours / (passes + alarms), 0.1, detail)
