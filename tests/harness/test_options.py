"""Flags and ini keys, as people type them."""

import re
from pathlib import Path

import pytest

from pytest_gpudet._harness.config.options import Options, flag, read_options


def options(pytester, *arguments):
    config = pytester.parseconfig("-p", "no:asyncio", *arguments)
    return read_options(config, config.option)


@pytest.mark.parametrize(
    "given",
    [
        *("repeat=0", "repeat=100001", "repeat=1.5", "seed=-1", "seed=4294967296", "seed=first"),
        *("test-seed=last", "sweep=0", "rerun=1001", "budget=nan", "budget=-1", "isolate=some"),
        *(
            "devices=gpu",
            "devices=cpu:0",
            "devices=cuda:0",
            "devices=cpu:",
            "lock=all,gpu",
            "lock=",
        ),
        *("lock-timeout=soon", "processes=-1", "shake=memory,dice", "report=", "report=."),
        *("shake=memory,none", "shake=none,none"),
    ],
)
def test_a_bad_value_names_the_option_and_what_it_takes(pytester, given):
    name, _, value = given.partition("=")
    with pytest.raises(pytest.UsageError, match=f"--gpudet-{name} takes "):
        options(pytester, f"--gpudet-{given}")
    if value not in ("", "."):
        key = f"gpudet_{name.replace('-', '_')}"
        with pytest.raises(pytest.UsageError, match=f"the ini key {key} takes "):
            options(pytester, "-o", f"{key}={value}")


def test_case_spaces_and_home_folders_are_understood(pytester):
    read = options(
        pytester,
        *("--gpudet-devices=CPU:2", "--gpudet-shake=Clock, memory", "--gpudet-lock=gpu, Slow"),
        *("--gpudet-lock-dir=~/locks", "--gpudet-seed=LAST"),
    )
    assert (read.devices, read.shake, read.lock) == ("cpu:2", ("memory", "clock"), ("gpu", "Slow"))
    assert (read.lock_dir, read.seed) == (Path.home() / "locks", "last")


AUDITS = ("memory", "listing", "streams")


@pytest.mark.parametrize(
    ("arguments", "shakes"),
    [
        ("--gpudet-audit", AUDITS),
        ("--gpudet-audit --gpudet-shake=atomics", (*AUDITS, "atomics")),
        ("--gpudet-audit -o gpudet_shake=atomics", (*AUDITS, "atomics")),
        ("-o gpudet_audit=true --gpudet-shake=memory", AUDITS),
        ("--gpudet-audit --gpudet-shake=none", ()),
        ("--gpudet-audit --gpudet-shake=None,clock,atomics", ("clock", "atomics")),
        ("--gpudet-audit -o gpudet_shake=clock --gpudet-shake=none", ()),
        ("--gpudet-shake=atomics", ("atomics",)),
        ("--gpudet-shake=none,threads", ("threads",)),
    ],
)
def test_shakes_add_to_the_audits_unless_none_leads_them(pytester, arguments, shakes):
    assert options(pytester, *arguments.split()).shake == shakes


@pytest.mark.parametrize("shake", ["none", "none,threads"])
def test_a_reproduce_command_keeps_the_audits_shakes_off(project, shake):
    project.write("[pytest]\ngpudet_audit = true\ngpudet_diagnose = false", "pytest.ini")
    project.write("def test_it(): assert 0")
    command = project.run(f"--gpudet-shake={shake}").expect(1).test["reproduce"]
    assert f"--gpudet-shake={shake}" in command.split()


@pytest.mark.parametrize("given", ["exact", "tolerance=0.1"])
def test_an_option_of_a_comparison_needs_one(pytester, given):
    with pytest.raises(pytest.UsageError, match="needs --gpudet-against"):
        options(pytester, f"--gpudet-{given}")


def test_the_help_lists_every_flag_under_a_job(project):
    output = project.run("--help").expect(0, "gpudet: investigate flaky tests").output
    listed = re.findall(r"^  (--gpudet-[a-z-]+)", output, re.M)
    assert sorted(listed) == sorted(map(flag, Options.__annotations__))


TABLES = ["tool.pytest.ini_options", *["tool.pytest"] * (pytest.version_tuple[0] > 8)]


@pytest.mark.parametrize("table", TABLES)
def test_toml_numbers_lists_and_booleans_are_understood(pytester, table):
    pytester.makepyprojecttoml(f"""
        [{table}]
        gpudet_seed = 0
        gpudet_budget = 1.5
        gpudet_shake = ["threads", "clock"]
        gpudet_diagnose = true
        gpudet_pin_entropy = false
        gpudet_report = "out/report.json"
    """)
    read = options(pytester)
    assert (read.seed, read.budget, read.shake) == (0, 1.5, ("threads", "clock"))
    assert (read.diagnose, read.pin_entropy) == (True, False)
    assert read.report == pytester.path / "out/report.json"


@pytest.mark.parametrize("workers", [[], ["-n2"]])
def test_a_bad_value_is_exit_4_without_a_traceback(project, workers):
    result = project.run("--gpudet-repeat=x", *workers).expect(4, "--gpudet-repeat takes")
    assert "Traceback" not in result.output


def test_cuda_without_a_gpu_is_a_usage_error_and_auto_says_why_it_took_cpus(project):
    project.write("def test_it(gpudet): pass")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    project.run("--gpudet-devices=cuda", env=hidden).expect(4, "found no usable GPU")
    project.run("--gpudet-devices=auto", env=hidden).expect(0, "ran on CPU devices, not a GPU (")


def test_the_flag_wins_over_the_mark_and_the_mark_over_the_ini_key(project):
    project.write("[pytest]\ngpudet_repeat = 4\ngpudet_test_seed = 40", "pytest.ini")
    project.write("""
        import pytest
        def test_plain(): pass
        @pytest.mark.deterministic(repeats=5, seed=50)
        def test_marked(): pass
    """)

    def given(*flags):
        return [
            (each["runs"], each["seed"], each["devices"])
            for each in project.run(*flags).tests.values()
        ]

    assert given() == [(4, 40, []), (5, 50, ["cpu:0"])]
    assert given("--gpudet-repeat=6", "--gpudet-test-seed=60") == [(6, 60, []), (6, 60, ["cpu:0"])]
