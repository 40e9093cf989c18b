"""Values on a command line that could be secrets are neither printed nor stored."""

import shlex

import pytest

from pytest_gpudet._values.secrets import hide, redact


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--lr 3e-4 --epochs=10 -n5 --amp --device cuda:0 sizes=64,128 .", None),
        ("--token hunter2 --verbose", "--token <hidden> --verbose"),
        ("--url=postgres://me:pw@host/db", "--url=<hidden>"),
        ("-phunter2 wandb.key=abc hunter2", "-p<hidden> wandb.key=<hidden> <hidden>"),
        (
            "--pin 1234 --password -x --id 12345678901",
            "--pin <hidden> --password <hidden> --id <hidden>",
        ),
        ("--key a=b", "--key <hidden>"),
    ],
)
def test_a_programs_arguments(given, shown):
    assert " ".join(hide(shlex.split(given))) == (shown or given)


def test_no_log_or_file_has_the_secret_and_the_command_is_still_tried_with_it(project):
    conftest = """
        def pytest_addoption(parser):
            parser.addoption("--api-token")
            parser.addoption("--header", nargs=2)
            parser.addoption("--size")
            parser.addini("login", "")
    """
    project.write(conftest, "conftest.py")
    project.write("""
        import os
        def test_it(request):
            if len(request.config.option.api_token) == 7: raise KeyError
        def test_dies(): os._exit(1)
    """)
    project.write("--header\nx\nhunter2", "more")
    secrets = ["--api-token=hunter2", "@more", "-ologin=hunter2", "--size", "12"]
    files = ["--junitxml=j.xml", "--gpudet-html=page.html"]
    result = project.run(*secrets, *files, "-n1", "--gpudet-diagnose", "--gpudet-rerun=2")
    result.expect(1, "'--api-token=<hidden>'", "--size 12", "Replace <hidden>")
    assert result.tests["test_it"]["verified"]["failures"] == 1
    written = [
        x.read_text(errors="replace")
        for x in project.path.rglob("*")
        if x.is_file() and x.name != "more"
    ]
    assert "hunter2" not in "".join([result.output, str(result.report), *written])


def test_a_long_value_is_hidden_anywhere_and_a_short_one_as_a_word():
    text = "ckpt.hunter2abc.npy, runhunter2abc.log, model.b['b'], bias"
    assert redact(text, ["hunter2abc", "b", "hidden"]) == (
        "ckpt.<hidden>.npy, run<hidden>.log, model.b['<hidden>'], bias"
    )


def test_a_text_that_differs_is_shown_without_the_secret_in_it(project):
    project.write("def pytest_addoption(parser): parser.addoption('--api-token')", "conftest.py")
    project.write("""
        import itertools
        calls = itertools.count()
        def test_it(pytestconfig): return f"?t={pytestconfig.option.api_token}&n={next(calls)}"
    """)
    result = project.run("--gpudet-repeat=2", "--api-token=swordfish-of-some-twenty-five-letters")
    result.expect(1, "'?t=<hidden>&n=0' vs '?t=<hidden>&n=1'")
    assert "letters" not in result.output
