"""The examples in the docs run, and print what the docs say that they print.

Within a section, a Python block that begins `# name.py` is a file, and a console block is commands
with lines of their output, in order; `...` stands for any text. Other Python blocks are scripts.
"""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

import pytest_gpudet
from pytest_gpudet._diagnosis.causes import Cause
from pytest_gpudet._harness.config.options import Options, flag
from tests.project import BASE_SEED
from tests.simgpu import gpu_command

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
FAILURE = r"^(Cause|Reproduce): |\d failed\b"  # in the output shown of a command that exits with 1
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.M | re.S)


def slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", "-")


def sections():
    for path, text in sorted(PAGES.items()):
        for section in re.split(r"^## ", text, flags=re.M):
            if blocks := BLOCK.findall(section):
                yield pytest.param(blocks, id=f"{path.stem}-{slug(section.splitlines()[0])}")


def squeezed(text):
    """Without what follows the terminal's width."""
    return re.sub(r"([ _=-])\1+", r"\1", text).strip()


def by_chance(line):
    """With `...` for the figures that a real race gives anew each time."""
    is_racy = re.search(r"most 147 ULP|first at|largest error|replays on|values=all", line)
    return re.sub(r"-?\d[\d.,e+-]*", "...", line) if is_racy else line


def assert_shows(result, expected):
    fails = any(re.search(FAILURE, line) for line in expected)
    lines = iter(map(squeezed, result.expect(int(fails)).output.splitlines()))
    for line in filter(None, (squeezed(by_chance(x)) for x in expected)):
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        assert any(map(pattern.fullmatch, lines)), f"no line {line!r} in {result}"


@pytest.mark.parametrize("blocks", list(sections()))
def test_the_examples_of_a_section(project, blocks):
    under = ()
    project.env["OMP_NUM_THREADS"] = "2"  # some faults take two threads
    for language, text in blocks:
        if "import torch" in text and not importlib.util.find_spec("torch"):
            pytest.skip("needs PyTorch")
        if "RelativeBias" in text:  # on a busy machine, two threads may take turns and never race
            project.env |= {"OMP_NUM_THREADS": "16", "MKL_DYNAMIC": "false"}
        if language == "console":
            for transcript in text.removeprefix("$ ").split("\n$ "):
                command, *expected = transcript.splitlines()
                if not re.search("--(gpudet-)?(seed|baseline)", command):
                    command += f" --gpudet-seed={BASE_SEED}"
                assert_shows(project.shell(command, under=under), expected)
        elif name := re.match(r"# (\w+\.py)\n", text):
            project.write(text, name[1])
            if "import cupy" in text:
                project.devices, under = "cuda", gpu_command(1)
        else:
            project.write(text, "script.py")
            project.shell(f"'{sys.executable}' script.py").expect(0)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            assert anchor in map(slug, re.findall(r"^#+ (.*)", PAGES[target], re.M)), anchor


def test_every_public_name_option_and_cause_is_documented():
    reference, causes = (PAGES[ROOT / "docs" / name] for name in ("reference.md", "causes.md"))
    names = [*pytest_gpudet.__all__, *map(flag, Options.__annotations__)]
    assert [name for name in names if not re.search(rf"`(with )?{name}[`(=]", reference)] == []
    assert sorted(re.findall(r"^## (.*)", causes, re.M)) == sorted(Cause)
