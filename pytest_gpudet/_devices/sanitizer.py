"""Find and run NVIDIA's compute-sanitizer, and parse its findings."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

NAME = "compute-sanitizer"
TOOLS = ("memcheck", "racecheck")  # not initcheck, which reports correct library code
# Within a pool's block an overrun is no error.
UNPOOLED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


class Access(NamedTuple):
    kernel: str
    path: str
    line: int | None
    direction: str = ""  # "read" or "write"
    text: str = ""  # of that line, if its source is known


class Finding(NamedTuple):
    tool: str
    what: str
    accesses: tuple[Access, ...]

    @property
    def is_out_of_bounds(self) -> bool:
        return self.tool == "memcheck" and bool(re.search(r"(?i)out.of.(bounds|range)", self.what))


def find() -> str | None:
    """Look on the path, in a CUDA toolkit, and in the nvidia-cuda-sanitizer-api wheel."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [Path(each, "bin") for each in toolkits if each]
    folders += [found for each in sys.path for found in Path(each).glob(f"nvidia/*/{NAME}")]
    return shutil.which(NAME) or shutil.which(NAME, path=os.pathsep.join(map(str, folders)))


def command(program: str, tool: str, report: Path) -> tuple[str, ...]:
    return (
        *(program, "--tool", tool),
        # By default it gives a program ten seconds to start CUDA, and collection may take longer.
        *("--launch-timeout", "0"),
        # Libraries make calls that fail by design, and those would use up its limit of records.
        *("--report-api-errors", "no"),
        *("--log-file", str(_log_of(report)), "--xml", "--save", str(report)),
    )


def _log_of(report: Path) -> Path:
    return report.with_suffix(".log")


def failure(report: Path) -> str | None:
    """Return why a run with no findings was not checked, as on an unsupported GPU."""
    log = _log_of(report).read_text("utf-8", "replace") if _log_of(report).exists() else ""
    errors = re.findall(r"^=+ (?:Internal Sanitizer )?(?:Error|Fatal): (.+)", log, re.M)
    if report.exists():
        errors += (each.findtext("what/text", "An error") for each in _errors(report.read_bytes()))
    elif not errors:
        return "It wrote no report."
    return " ".join(f"{each.strip().rstrip('.')}." for each in dict.fromkeys(errors)) or None


def read(report: bytes, tool: str, sources: Sequence[str] = ()) -> list[Finding]:
    """Return one finding for each fault, however many threads met it. The report may be cut off.

    `sources` are the texts that were compiled, from files that are gone by now.
    """
    findings: dict[Finding, None] = {}
    for record in _errors(report):
        # A record with no place in a kernel is about the sanitizer itself.
        if accesses := [each._replace(text=_text(each, sources)) for each in _accesses(record)]:
            what = record.findtext("what/text") or "An error"
            findings[Finding(tool, what, tuple(dict.fromkeys(accesses)))] = None
    return list(findings)


def _errors(report: bytes) -> Iterator[ElementTree.Element]:
    """Return the report's errors, except for failed API calls, which only follow from a fault."""
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(["end"])
    with suppress(ElementTree.ParseError):
        parser.feed(report)
        for *_, record in parser.read_events():
            if not isinstance(record, ElementTree.Element) or record.findtext("kind") == "Api":
                continue
            if record.findtext("level") in ("Error", "Fatal"):
                yield record


def _accesses(record: ElementTree.Element) -> Iterator[Access]:
    for holder in (record, *record.iterfind("what/source"), *record.iterfind("what/destination")):
        if (where := holder.find("where")) is not None:
            line = where.findtext("line", "")
            direction = holder.findtext("direction") or holder.findtext("what/direction", "")
            yield Access(
                where.findtext("func", ""),
                where.findtext("path", ""),
                int(line) if line.isdecimal() else None,
                direction.lower(),
            )


def source_of(access: Access, sources: Sequence[str]) -> list[str]:
    """Return the source texts that may hold a finding's line."""
    if os.path.isfile(access.path):
        return [Path(access.path).read_text("utf-8", "replace")]
    name = re.escape(re.split(r"[<(]", access.kernel)[0].split()[-1]) if access.kernel else "$^"
    return [each for each in sources if re.search(rf"\bvoid\b[^;{{]*\b{name}\s*\(", each)]


def _text(access: Access, sources: Sequence[str]) -> str:
    if not access.line:
        return ""
    lines = (each.split("\n")[access.line - 1 : access.line] for each in source_of(access, sources))
    texts = {each[0].strip() for each in lines if each}
    return texts.pop() if len(texts) == 1 else ""
