"""Baselines: digests in a committed file, which show when another run gives different bits."""

import json
import re
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from pytest_gpudet._seeding.seeds import MAX_SEED
from pytest_gpudet._values import secrets
from pytest_gpudet._values.baselines.migration import by_name, migrated, name_of
from pytest_gpudet._values.baselines.renaming import renamed, why_absent
from pytest_gpudet._values.files import write_json
from pytest_gpudet._values.recorder import Leaf, Origin, Values

FORMAT = 1
_PARTS = ("values", "more", "all")  # the keys of an entry that hold digests
_SHOWN = 5


class BaselineError(Exception):
    pass


def entry_for(seed: int, values: Values, *, everything: bool = False) -> dict[str, Any]:
    """Make a test's entry, with a line for each value, so that a diff shows which changed.

    "values" has what the test gives, "more" the second operands of its assertions, and "all" what
    --gpudet-values=all adds. Only the parts that both entries have are compared. "order" lists the
    names in "all" as the run gave them, which distinguishes a rename from a swap.
    """
    entry: dict[str, Any] = {"seed": seed, **{part: {} for part in _PARTS[: 2 + everything]}}
    for key, leaf in values.items():
        part = (leaf.origin > Origin.GIVEN) + (leaf.origin >= Origin.CHECKED)
        if not leaf.is_incidental:
            entry[_PARTS[part]][str(key)] = f"{leaf.type} {leaf.digest}"
    if entry.get("all"):
        entry["order"] = list(dict.fromkeys(map(name_of, entry["all"])))
    return entry


def with_numbers(entry: Mapping[str, Any], values: Values) -> dict[str, Any]:
    """Add sketches to an entry that is to be stored. They only serve to describe a mismatch."""
    from pytest_gpudet._values.baselines.sketch import sketch

    return {**entry, "numbers": {str(k): x for k, leaf in values.items() if (x := sketch(leaf))}}


def is_empty(entry: Mapping[str, Any]) -> bool:
    return not any(entry.get(part) for part in _PARTS)


@dataclass
class Baseline:
    """The contents of a baseline file."""

    seed: int
    environment: dict[str, Any] = field(default_factory=dict)
    tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    distinct_fixtures: bool = True
    """Whether a shared fixture draws different numbers for each parameter of those it uses.

    In a file without this key it drew the same numbers, and must keep doing so.
    """
    earlier: dict[str, Any] = field(default_factory=dict)
    """By their digests, the environments of the entries that an update has left as they were."""

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            document = json.loads(path.read_bytes())  # from bytes, it detects a BOM and UTF-16
        except OSError as error:
            raise BaselineError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise _damaged(path, f"it is not JSON: {error}") from None
        if not isinstance(document, dict) or type(document.get("format")) is not int:
            raise _damaged(path, 'it has no "format" number')
        if document["format"] > FORMAT:
            raise BaselineError(
                f"{path} has format {document['format']}, which is newer than this release reads "
                f"({FORMAT}); upgrade pytest-gpudet"
            )
        if problem := _problem(document):
            raise _damaged(path, problem)
        distinct = document.get("distinct_fixtures") is True
        earlier = document.get("earlier", {})
        return cls(document["seed"], document["environment"], document["tests"], distinct, earlier)

    def write(self, path: Path) -> None:
        document = {"format": FORMAT, **vars(self)}
        if not self.earlier:
            del document["earlier"]
        write_json(path, document, sort_keys=True)

    def environment_of(self, test: str) -> dict[str, Any]:
        found: dict[str, Any] = self.earlier.get(
            self.tests[test].get("earlier", ""), self.environment
        )
        return found

    def keep_environment(self) -> None:
        """Tie the present entries to their environment, before that is replaced."""
        digest = xxhash.xxh32_hexdigest(json.dumps(self.environment, sort_keys=True).encode())
        self.earlier[digest] = self.environment
        for entry in self.tests.values():
            entry.setdefault("earlier", digest)

    def update(self, entries: Mapping[str, Any], environment: dict[str, Any]) -> None:
        for name, entry in entries.items():
            self.tests[name] = _with_uncollected(entry, self.tests.get(name))
            if is_empty(self.tests[name]):
                del self.tests[name]
        used = {each.get("earlier") for each in self.tests.values()}
        self.earlier = {digest: x for digest, x in self.earlier.items() if digest in used}
        self.environment = environment

    def mismatches(
        self,
        test: str,
        entry: Mapping[str, Any],
        unordered: Container[str] = (),
        dropped: Iterable[str] = (),
        leaves: Mapping[str, Leaf] = {},
    ) -> list[str] | None:
        """Return a line for each difference, or None if nothing is stored at this seed.

        `unordered` names the values from other threads and processes, and `dropped` those that
        turned out to be timings or scratch memory. `leaves` are the entry's.
        """
        stored = self.tests.get(test)
        if stored is None or stored["seed"] != entry["seed"]:
            return None
        stored = migrated(stored, entry, unordered)
        parts = [part for part in _PARTS if part in stored and part in entry]
        if not any(stored[part] for part in parts) and not is_empty(stored):
            parts = [part for part in _PARTS if part in stored]  # a match must compare something
        old, new = (
            {k: v for part in parts for k, v in each.get(part, {}).items()}
            for each in (stored, entry)
        )
        # A name that is redacted now may have been stored in full.
        old = {k if k in new else secrets.redact(k, secrets.hidden()): v for k, v in old.items()}
        excused = {*dropped, *_moved_checks(stored.get("all", {}), entry.get("all", {}))}
        excused.update(_new_checks(old, new, leaves), renamed(stored, entry))
        names = [*new, *sorted(old.keys() - new.keys(), key=_in_order_of_numbers)]
        names = [x for x in names if old.get(x) != new.get(x) and x not in excused]
        names.sort(key=lambda name: name in stored.get("all", ()))  # Show recorded values first.
        lines = []
        for name in names[:_SHOWN]:
            was, now = old.get(name, "absent"), new.get(name, "absent")
            lines.append(f"{name}  was {was}, is {now}")
            if name not in new and name in stored.get("all", ()) and "all" in entry:
                lines.append(f"  {why_absent(name, old, new)}")
            elif name in leaves and was.rpartition(" ")[0] == leaves[name].type:
                lines += _movement(stored.get("numbers"), name, leaves[name])
        return [*lines, f"and {len(names) - _SHOWN:,} more"] if len(names) > _SHOWN else lines


def _with_uncollected(entry: dict[str, Any], stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keep the stored part "all" in an update that was run without --gpudet-values=all."""
    if stored is None or "all" in entry or "all" not in stored or stored["seed"] != entry["seed"]:
        return entry
    numbers = stored["numbers"] if isinstance(stored.get("numbers"), dict) else {}
    numbers = {key: x for key, x in numbers.items() if key in stored["all"]} | entry["numbers"]
    kept = {key: stored[key] for key in ("all", "order", "earlier") if key in stored}
    return entry | kept | {"numbers": numbers}


def _new_checks(
    old: Mapping[str, str], new: Mapping[str, str], leaves: Mapping[str, Leaf]
) -> Iterator[str]:
    """Return the keys of each kind of assertion that a test now makes on further lines too.

    A line that merely runs more often is a change, as when training stops later.
    """
    before = by_name(old)
    for name, keys in by_name(key for key in new if key.startswith("assert")).items():
        unmet = deque(old[key] for key in before.get(name, []))
        old_lines, new_lines = set(), set()
        for key in keys:
            if unmet and unmet[0] == new[key]:
                unmet.popleft()
                old_lines.add(leaves[key].where)
            else:
                new_lines.add(leaves[key].where)
        if not unmet and old_lines.isdisjoint(new_lines):
            yield from (*before.get(name, []), *keys)


def _in_order_of_numbers(key: str) -> str:
    """Return a sort key that puts "loss #401" before "loss #1000"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), key)


def _moved_checks(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    """Return the keys of the part "all" whose differences do not count as changes.

    A test may now check or hold more than is stored, which renumbers later occurrences. A check in
    a polling loop is also made more often in one run than in another.
    """
    before, now = by_name(old), by_name(new)
    for name, keys in now.items():
        stored_keys = before.get(name, [])
        fewer, more = sorted(([old[x] for x in stored_keys], [new[x] for x in keys]), key=len)
        rest = iter(more)
        is_gained = len(keys) >= len(stored_keys)
        if all(each in rest for each in fewer) and (is_gained or set(more) == set(fewer)):
            yield from (*stored_keys, *keys)


def _movement(numbers: object, name: str, leaf: Leaf) -> list[str]:
    from pytest_gpudet._values.baselines.sketch import movement, sketch

    old = numbers.get(name) if isinstance(numbers, dict) else None
    return [f"  {words}"] if old and (words := movement(old, sketch(leaf))) else []


def _problem(document: Mapping[str, Any]) -> str | None:
    if document["format"] != FORMAT:
        return f"there is no format {document['format']}"
    if not _is_seed(document.get("seed")):
        return '"seed" is not a number from 0 to 2**32 - 1'
    for key in ("environment", "tests"):
        if not isinstance(document.get(key), dict):
            return f'"{key}" is not an object'
    earlier = document.get("earlier", {})
    if not (isinstance(earlier, dict) and all(isinstance(x, dict) for x in earlier.values())):
        return '"earlier" is not an object of environments'
    for test, entry in document["tests"].items():
        if not (
            isinstance(entry, dict)
            and _is_seed(entry.get("seed"))
            and "values" in entry
            and isinstance(entry.get("earlier", ""), str)
            and all(_is_lines(entry.get(part, {})) for part in _PARTS)
        ):
            return f"the entry for {test} is not a seed and a set of digests"
    return None


def _is_lines(part: object) -> bool:
    return isinstance(part, dict) and all(isinstance(line, str) for line in part.values())


def _is_seed(value: object) -> bool:
    return type(value) is int and 0 <= value <= MAX_SEED


def _damaged(path: Path, problem: str) -> BaselineError:
    return BaselineError(
        f"{path} is damaged, or is not a baseline: {problem}. It was left as it is; "
        "restore it, or delete it and run with --gpudet-baseline-update"
    )
