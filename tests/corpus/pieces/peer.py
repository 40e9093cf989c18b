"""Grade SGLang's comparator on these pairs: `python -m tests.corpus.pieces.peer`.

It needs `pip install --no-deps sglang` and `pip install polars einops pydantic rich`. It is given
every module's output, the results and the weights' gradients. Their rows are aligned for it from
float64 runs, and its threshold is the best one in hindsight. A user would have neither.
"""

import io
import json
import sys
import tempfile
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_leaves

from tests.corpus import pairs

MEASURES = "rel_diff", "max_abs_diff", "mean_abs_diff"  # those that it can set a threshold on


class Measured(NamedTuple):
    case: pairs.Case
    differences: dict[str, dict]  # for each dump, in the order of the run
    first: str | None  # the first module whose exact output differs


def _comparator():
    """Import the comparator alone, without the server or the dumper, which uses the network."""
    package, dumper = ModuleType("sglang"), ModuleType("sglang.srt.debug_utils.dumper")
    package.__path__ = find_spec("sglang").submodule_search_locations
    dumper.get_truncated_value = lambda value: None  # It is only used to print samples.
    sys.modules.update({each.__name__: each for each in (package, dumper)})
    return import_module("sglang.srt.debug_utils.comparator.entrypoint")


def _run(program, variant):
    """Return the rows that each module gave, and the results."""
    parents, rows = {}, defaultdict(list)

    def name_of(module):
        parent, name = parents.get(module, (None, "net"))
        return name if parent is None else f"{name_of(parent)}.{name}"

    def keep(module, inputs, output):
        arrays = (x for x in tree_leaves(output) if torch.is_tensor(x) and x.ndim > 1)
        if (array := next(arrays, None)) is not None:
            rows[name_of(module)].append(array.detach().flatten(0, -2).clone())

    def adopt(parent, name, module):
        parents.setdefault(module, (parent, name))  # A slice of a ModuleList adopts them again.

    with (
        modules.register_module_module_registration_hook(adopt),
        modules.register_module_forward_hook(keep),
    ):
        results = pairs.results(program, variant)
    alike = {name: x for name, x in rows.items() if len({each.shape[1] for each in x}) == 1}
    return {name: torch.cat(each) for name, each in alike.items()}, results


def _nearest(rows, among):
    return torch.cdist(rows, among, compute_mode="donot_use_mm_for_euclid_dist").min(1)


def _dumps(case):
    """Return pairs of aligned arrays by name, and the first module that truly differs."""
    a, b = pairs.draw(case).variants
    (real_a, results_a), (real_b, results_b) = (_run(case.program, each) for each in (a, b))
    exact_a, exact_b, cured = (
        _run(case.program, replace(each, exact=True))[0] for each in (a, b, replace(b, fault=None))
    )
    dumps, first = {}, None
    for name, rows in exact_a.items():
        if not all(name in each for each in (real_a, real_b, exact_b, cured)):
            continue
        counts = len(real_a[name]), len(real_b[name])
        if counts != (len(rows), len(exact_b[name])) or rows.shape[1] != cured[name].shape[1]:
            continue  # A near tie sent a token to another expert, or tokens are the last dimension.
        gaps, partners = _nearest(rows, cured[name])
        if len(exact_b[name]) != len(cured[name]):
            partners = _nearest(rows, exact_b[name]).indices
        if (shared := gaps < pairs.SOUND).any():
            dumps[name] = real_a[name][shared], real_b[name][partners[shared]]
            if pairs.distance([rows[shared]], [exact_b[name][partners[shared]]]) > pairs.SOUND:
                first = first or name
    both = zip(results_a, results_b, strict=True)
    return dumps | {f"result{n}": each for n, each in enumerate(both)}, first


def _measure(comparator, case):
    dumps, first = _dumps(case)
    with tempfile.TemporaryDirectory() as root:
        folders = Path(root, "baseline"), Path(root, "target")
        for side, folder in enumerate(folders):
            folder.mkdir()
            for n, (name, arrays) in enumerate(dumps.items()):
                file = folder / f"step=0___rank=0___dump_index={n}___name={name}.pt"
                torch.save({"value": arrays[side], "meta": {}}, file)
        options = [f"--{each.name}-path={each}" for each in folders]
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()):
            comparator.run(comparator.parse_args([*options, "--output-format=json"]))
    records = map(json.loads, output.getvalue().splitlines())
    found = {each["name"]: each["diff"] for each in records if "diff" in each}
    return Measured(case, {name: found[name] for name in dumps}, first)


def _grade(measured, measure, threshold):
    """Count false passes, false alarms and right modules."""
    passes = alarms = right = 0
    for case, differences, first in measured:
        failed = [name for name, each in differences.items() if each[measure] > threshold]
        passes += bool(case.fault and not failed)
        alarms += bool(failed and not case.fault)
        right += first in failed[:1]
    return passes, alarms, right


def main():
    torch.set_num_threads(1)
    comparator = _comparator()
    measured = [_measure(comparator, case) for case in pairs.cases("pieces")]
    placeable = sum(bool(each.first) for each in measured)
    for measure in MEASURES:
        values = {x[measure] for each in measured for x in each.differences.values()}
        grades = {threshold: _grade(measured, measure, threshold) for threshold in values}
        best = min(grades, key=lambda each: (sum(grades[each][:2]), -grades[each][2]))
        passes, alarms, right = grades[best]
        print(f"{measure} <= {best:.2e}: {passes} false passes and {alarms} false alarms")
        print(f"  the right module for {right} of the {placeable} faults that change one's output")


if __name__ == "__main__":
    main()
