"""The examples in the docs run, and print what the docs say that they print.

Within a section, a Python block that begins `# name.py` is a file, and a console block is commands
with consecutive lines of their output. A line of `...` skips lines, and within a line `...` stands
for one word. Other Python blocks are scripts.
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
TROUBLE = "Cause: ", "Not verified", "Warning"  # which an example may not leave out
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.M | re.S)


def slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", "-")


def sections():
    for path, text in sorted(PAGES.items()):
        for section in re.split(r"^## ", text, flags=re.M):
            if blocks := BLOCK.findall(section):
                yield pytest.param(blocks, id=f"{path.stem}-{slug(section.splitlines()[0])}")


def squeezed(lines):
    """Drop blank lines, and the padding that depends on the terminal's width."""
    return [re.sub(r"([ _=-])\1+", r"\1", line).strip() for line in lines if line.strip()]


def pattern(line):
    if line == "...":
        return r"(?:.*\n)*?"
    line = re.sub(r"(?<= in )[\d.]+s\b", "...", line)  # pytest's timing
    return r"\S+".join(map(re.escape, line.split("..."))) + r"(?: \([\d:]+\))?\n"


def assert_shows(result, shown):
    fails = any(re.search(FAILURE, line) for line in shown)
    output = "".join(f"{x}\n" for x in squeezed(result.expect(int(fails)).output.splitlines()))
    assert re.search("^" + "".join(map(pattern, squeezed(shown))), output, re.M), (shown, result)
    for sign in TROUBLE:
        assert output.count(sign) == "\n".join(shown).count(sign), (sign, result)


@pytest.mark.parametrize("blocks", list(sections()))
def test_the_examples_of_a_section(project, blocks):
    under = ()
    project.env["OMP_NUM_THREADS"] = "2"  # some faults take two threads
    for language, text in blocks:
        for name in re.findall(r"^(?:import|from) (torch|transformers)\b", text, re.M):
            if not importlib.util.find_spec(name):
                pytest.skip(f"needs {name}")
        if language == "console":
            for transcript in text.removeprefix("$ ").split("\n$ "):
                command, *expected = transcript.splitlines()
                if "pytest " in command and not re.search("--gpudet-(seed|baseline)", command):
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
