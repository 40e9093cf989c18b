"""What the functions that a program calls hold, and which of its variables are only settings."""

import sys
import textwrap
from contextlib import suppress

import pytest

from pytest_gpudet._command.settings import settings
from pytest_gpudet._program.top_level import TopLevel
from pytest_gpudet._values import active
from pytest_gpudet._values.run import Run
from pytest_gpudet._values.unasked.held import take_variables

MAIN = "def main(*given, **named):\n    w = np.ones(2)\n"


@pytest.fixture
def execute(tmp_path):
    def run(text):
        (file := tmp_path / "train.py").write_text(f"import sys, numpy as np\n{text}")
        top, variables = TopLevel(run := Run(0, everything=True)), {"__name__": "__main__"}
        code = top.compile(file.read_text(), str(file))
        with active.As(run):
            with suppress(SystemExit):
                exec(code, variables)
            top.finish()
            take_variables(variables, code, {})
        assert sys.getprofile() is None
        return run

    return run


@pytest.mark.parametrize(
    "text",
    [
        f"{MAIN}if __name__ == '__main__':\n    sys.exit(main())",
        f"{MAIN}    sys.exit(0)\nmain()",
        f"def parse(): return 'a'\n{MAIN}main(parse(), a=parse())\nprint('done')",
        f"{MAIN}    raise KeyError\ntry:\n    main()\nexcept KeyError:\n    pass",
        f"def timed(f):\n    def call(): return f()\n    return call\n@timed\n{MAIN}main()",
        f"import contextlib\n@contextlib.contextmanager\ndef c(): yield\n@c()\n{MAIN}main()\n1",
        f"import asyncio\nasync {MAIN}asyncio.run(main())",
        "class Job:\n    def main(self):\n        w = np.ones(2)\nJob().main()",
        f"import click\n@click.command()\n{MAIN}main([])",
        f"import click\n@click.group()\ndef cli(): pass\n@cli.command()\n{MAIN}cli(['main'])",
        f"import typer\napp = typer.Typer()\n@app.command()\n{MAIN}app([])".replace(
            "*given, **named", ""
        ),
    ],
)
def test_main_is_found_however_it_is_called(execute, text):
    for module in {"click", "typer"} & set(text.split()):
        pytest.importorskip(module)
    assert list(map(str, execute(text).values())) == ["main:w"]


def test_a_loop_takes_its_first_calls_and_says_so(execute):
    run = execute(f"{MAIN}for _ in range(100): main()")
    assert len(run.values()) == 9
    assert "first 9 iterations" in run.left_out["main"]


def test_calls_see_the_top_level_as_their_caller(execute):
    text = """
        import collections
        exec("made = 1")
        Point = collections.namedtuple("Point", "x")
        def caller(): return sys._getframe(1).f_code.co_name
        assert (globals()["made"], Point.__module__, caller()) == (1, "__main__", "<module>")
        assert dict(**{"a": 1}, b=len(x := [*range(2)])) == {"a": 1, "b": 2}
        done = np.ones(1)
    """
    assert "done" in map(str, execute(textwrap.dedent(text)).values())


def test_a_program_that_is_too_deep_to_rewrite_still_runs(execute):
    assert list(map(str, execute(f"w = np.ones(1){' + 1' * 600}").values())) == ["w"]


def test_settings_are_told_by_their_numbers(execute, tmp_path):
    (tmp_path / "config.json").write_text('{"rate": 0.003, "layers": [64, 32]}')
    text = f"""
        import json, pathlib
        config = json.loads(pathlib.Path({str(tmp_path)!r}, "config.json").read_text())
        rate, given = config["rate"], float("2e-4")
        MEAN = np.array([[0.485, -0.456], [0.406, 7]], "float32")
        ones, shifted, metrics = np.ones(4), MEAN + 9, dict(loss=float(np.log(3)))
    """
    values = execute(textwrap.dedent(text)).values()
    constants = settings(values, [str(tmp_path / "train.py")], ["--rate=2e-4"])
    assert [key.name for key in values if key not in constants] == [
        *("ones", "shifted", "metrics['loss']")
    ]
    assert len(constants) == 5
