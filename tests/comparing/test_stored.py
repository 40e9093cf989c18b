"""Stored traces: the flags, the command, and files that are damaged, cut short or not ours."""

import shutil
import sys
import zlib
from pathlib import Path

import pytest

from pytest_gpudet._command import main
from pytest_gpudet._recording import store
from pytest_gpudet._recording.folders import MARKER, Folder

SAMPLE = Path(__file__).parents[1] / "formats" / "traces-1"
TESTS = """
    import time
    import numpy as np, pytest
    def scaled(x):
        return x * 1.5
    def test_same():
        return np.random.rand(9) + 1
    def test_rounding():
        x = np.random.rand(99)
        return x * 0.1 * 3
    def test_differs():
        y = scaled(np.random.rand(9))
        assert y.sum() > 0
    @pytest.mark.parametrize("token", ["hunter2"])
    def test_times(token):
        start = time.perf_counter()
        y = np.random.rand(9).cumsum()
        seconds = time.perf_counter() - start
    def test_nothing():
        pass
"""


def unpacked(file):
    with file.open("rb") as opened:
        opened.readline()
        return repr(list(store._frames(opened, file)))


def test_another_checkout(project, capsys):
    project.write(TESTS, "old/test_it.py")
    edited = TESTS.replace("1.5", "1.25").replace("x * 0.1 * 3", "x * 0.3")
    project.write(
        f"\n    # A comment.{edited}\n    def test_new():\n        return 1.0", "new/test_it.py"
    )
    project.run("--gpudet-trace=../a", "-n2", cwd="old", seed=5).expect(0, "stored 5 traces")
    flags = "--gpudet-against=../a", "--gpudet-trace=../b", "--gpudet-html=../page.html"
    result = project.run(*flags, cwd="new", seed=None)
    result.expect(
        1, "The runs diverge at test_it.py:5", "1 with no stored trace", "1 with no values"
    )
    verdicts = {name: x["parting"] and x["parting"]["verdict"] for name, x in result.tests.items()}
    assert verdicts == {
        "test_same": "same",
        "test_rounding": "rounding",
        "test_differs": "differs",
        "test_times[hunter2]": "same",
        "test_nothing": None,
        "test_new": None,
    }
    assert [name for name, x in result.outcomes.items() if x == "failed"] == ["test_differs"]
    test = result.tests["test_differs"]
    assert (test["culprit"], test["runs"]) == ("test_it.py:5", 1)
    assert test["parting"]["other_stack"] == ["test_it.py:11", "test_it.py:4"]
    assert test["parting"]["why"] == "the inputs are equal, but a constant is 1.25, and was 1.5"
    assert "The other run" in project.read("page.html")
    project.shell(test["reproduce"], cwd="new").expect(1, "The runs diverge at test_it.py:5")
    exact = project.run(
        "--gpudet-against=../a", "--gpudet-exact", "-k", "rounding", cwd="new", seed=None
    )
    exact.expect(1, "The first bit differs at test_it.py:10")
    for file in (project.path / "a").glob("*.trace"):
        text = file.name + unpacked(file)
        assert not any(each in text for each in ("hunter2", str(project.path), "x * "))
    assert main(["--diff", str(project.path / "a"), str(project.path / "b")]) == 1
    assert "2 bitwise identical" in capsys.readouterr().out


def test_folders_that_cannot_be_used(project):
    project.write("def test_it(): return 1.0")
    project.write("mine", "notes/file.txt")
    project.run("--gpudet-trace=notes").expect(4, "has other files")
    project.run("--gpudet-against=notes").expect(4, "holds no traces")
    project.run("--gpudet-trace=a", "--gpudet-against=./a").expect(4, "would overwrite")
    assert [each.name for each in (project.path / "notes").iterdir()] == ["file.txt"]


PROGRAM = """
    import os, sys, torch
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[1]))
    for step in range(6):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if step == 3 and sys.argv[2:]:
            os.kill(os.getpid(), 9)
"""


def test_a_program_and_one_that_crashed(project, capsys):
    pytest.importorskip("torch")
    project.write(PROGRAM, "train.py")
    project.shell("gpudet --trace=crashed train.py 0.1 crash")
    result = project.shell("gpudet --trace=a --against=crashed train.py 0.2")
    result.expect(
        1, "The runs diverge in aten.add_, called from train.py:8", "`alpha` is -0.2, and was -0.1"
    )
    result.expect(1, "as far as both go")
    assert main(["--diff", *[str(project.path / "a")] * 2]) == 0
    assert "The runs gave the same bits in 4 results." in capsys.readouterr().out


@pytest.fixture
def sample(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "copy")
    [file] = Folder.open(tmp_path / "copy").files()
    return file


def diff(file):
    return main(["--diff", str(SAMPLE), str(file.parent)])


def test_a_damaged_byte_is_an_error(sample, capsys):
    whole = sample.read_bytes()
    for position in range(0, len(whole), 97):
        sample.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        assert diff(sample) == 2
        assert "is damaged" in capsys.readouterr().err


def test_a_file_that_is_cut_short_never_passes(sample, capsys):
    sample.write_bytes(sample.read_bytes()[: sample.stat().st_size * 3 // 4])
    assert diff(sample) == 3
    assert "as far as both go" in capsys.readouterr().out


def test_a_newer_format_is_refused(sample, capsys):
    sample.write_bytes(sample.read_bytes().replace(b"gpudet trace 1", b"gpudet trace 3"))
    assert diff(sample) == 2
    assert "Upgrade" in capsys.readouterr().err
    (sample.parent / MARKER).write_text('{"format": 3}')
    assert diff(sample) == 2
    assert f"{MARKER} has format 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "record", [b"[]", b'{"nodes":1,"edges":0}', b'{"results":[[1]]}', b"\x80\x04K\x01."]
)
def test_a_record_that_makes_no_sense_is_an_error(sample, record):
    writer = store.Writer(sample, store.read_header(sample), str)
    writer.close()
    body = zlib.compress(record + b"\n")
    length = len(body).to_bytes(4, "little")
    with sample.open("ab") as file:
        file.write(store._HEAD.pack(len(body), zlib.crc32(length), zlib.crc32(body)) + body)
    assert diff(sample) == 2


def test_a_crash_keeps_the_stored_trace_and_gives_no_pass(project):
    project.write("import numpy as np\nw = np.arange(8.0) * 3", "good.py")
    project.write("import numpy as np\nw = np.arange(8.0) * 3\nimport nosuch", "bad.py")
    project.shell("gpudet --trace=before good.py").expect(0)
    project.shell("gpudet --trace=before bad.py").expect(1)
    assert len(list((project.path / "before").iterdir())) == 2
    project.shell("gpudet --against=before good.py").expect(0, "the same bits")
    project.shell("gpudet --trace=crashed bad.py").expect(1)
    project.shell("gpudet --against=crashed good.py").expect(3, "the other run crashed")


def test_a_file_that_inflates_and_a_pointer_are_refused(sample, capsys):
    store.Writer(sample, store.read_header(sample), str).close()
    body = zlib.compress(b" " * 2**26)
    with sample.open("ab") as file:
        length = len(body).to_bytes(4, "little")
        file.write(store._HEAD.pack(len(body), zlib.crc32(length), zlib.crc32(body)) + body)
    assert diff(sample) == 2
    assert "unpacks to far more" in capsys.readouterr().err
    sample.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert diff(sample) == 2
    assert "Git LFS pointer" in capsys.readouterr().err


def test_the_gate_takes_a_tolerance_and_known_offenders_and_needs_one_comparison(project):
    test = "import numpy as np\ndef test_it(): return np.arange(8.0) * {}\ndef test_empty(): pass"
    project.write(test.format(1.5))
    project.run("--gpudet-trace=a").expect(0)
    project.write(test.format(1.501))
    project.run("--gpudet-against=a", "--gpudet-tolerance=0.01").expect(0)
    project.run("--gpudet-against=a", "--gpudet-tolerance=1e-5").expect(1, "tolerance is 1e-05")
    project.write("test_it.py::test_it", "known.txt")
    project.run("--gpudet-against=a", "--gpudet-known=known.txt").expect(0, "1 known offender")
    project.run("--gpudet-against=a", "-k", "empty").expect(1, "no test had values")


def test_coverage_loses_no_line_under_a_trace(project):
    pytest.importorskip("coverage")
    project.write("def double(x):\n    y = x * 2\n    return y", "lib.py")
    project.write("import lib, numpy as np\ndef test_it():\n    return lib.double(np.ones(3))")
    python = f"'{sys.executable}' -m coverage"
    project.shell(f"{python} run --include=lib.py -m pytest --gpudet-trace=a").expect(0)
    project.shell(f"{python} report").expect(0, "100%")
