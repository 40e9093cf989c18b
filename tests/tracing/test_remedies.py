"""Each op's cure is tried, and what hides an op is named."""

import re

import pytest

from tests.tracing.marks import found, marked_lines

pytest.importorskip("torch")

OPS = """
    import os, random, torch
    hardware = random.Random(os.getpid())
    def ulps(x): return torch.tensor([hardware.randrange(256) for _ in x])  # so two runs never tie

    def op(name, steady):
        @torch.library.custom_op(f"lib::{name}", mutates_args=[])
        def run(x: torch.Tensor) -> torch.Tensor:
            return x * (1 + (not steady()) * ulps(x) * 2**-23)
        return run

    def refuses():
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))  # the one that the CPU refuses too

    cured = op("cured", torch.are_deterministic_algorithms_enabled)
    conv = op("conv", lambda: torch.backends.cudnn.deterministic)
    refused, ignored, unused = op("refused", refuses), op("ignored", bool), op("unused", bool)
"""
# Not with custom_op, whose imports would add seconds to each of many processes.
TUNED = """
    import os, torch
    ops = torch.library.Library("lib", "DEF")
    ops.define("tuned_conv(Tensor x) -> Tensor")
    def convolve(x): return x * (1 + torch.backends.cudnn.benchmark * os.getpid() * 2**-23)
    ops.impl("tuned_conv", convolve, "CPU")
    tuned = torch.ops.lib.tuned_conv
"""


@pytest.fixture
def project(project):
    project.write(OPS, "site-packages/lib.py")
    project.env["PYTHONPATH"] = "site-packages"
    return project


def test_a_setting_may_cure_an_op_refuse_it_or_silently_leave_it(project):
    project.write("""
        import lib, torch
        def test_it():
            x = torch.full((4,), 0.3)
            a = lib.cured(x)
            lib.unused(x)
            b = lib.conv(x)
            c = lib.refused(x)
            d = lib.ignored(x)
            return a, b, c, d
        def test_after():
            assert not torch.are_deterministic_algorithms_enabled()
            assert not torch.backends.cudnn.deterministic
    """)
    result = project.run("--gpudet-repeat=5", "--gpudet-diagnose", "-Werror")
    result.expect(1, "Cause: unordered-sum, in 4 ops", "1 failed, 1 passed")
    remedies = {x["op"]: x["remedy"] for x in result.tests["test_it"]["sources"]}
    switch = "torch.use_deterministic_algorithms(True)"
    refusal = f"{switch} is not enough, since it raises an error for lib.refused."
    assert remedies["lib.cured"].startswith(refusal)
    assert "deterministic = True makes this op deterministic, but is not" in remedies["lib.conv"]
    assert remedies["lib.refused"].startswith("PyTorch has no deterministic implementation")
    assert remedies["lib.ignored"].startswith(f"{switch} does not cure it")
    assert "cures it" not in result.output


def test_the_narrowest_setting_with_which_the_whole_test_passes_is_advised_with_its_cost(project):
    project.write("""
        import lib, torch
        x = torch.full((4,), 0.3)
        def test_narrow(): return lib.conv(x)
        def test_mode(): return lib.cured(x)
        def test_like_that_but_refused(): return lib.cured(x), lib.refuses()
        def test_overridden():
            torch._C._set_deterministic_algorithms(False)
            return lib.cured(x + 1), lib.conv(x)[:0]
    """)
    result = project.run("--gpudet-repeat=5", "--gpudet-diagnose").expect(1, "4 failed")
    remedies = {name: each["sources"][0]["remedy"] for name, each in result.tests.items()}
    assert remedies["test_narrow"].startswith("torch.backends.cudnn.deterministic = True cures it")
    assert remedies["test_mode"].startswith("torch.use_deterministic_algorithms(True) cures it")
    assert "for aten.put_. gpuops.torch.enforce() cures" in remedies["test_like_that_but_refused"]
    assert "turn it off again. gpuops.torch.enforce() cures" in remedies["test_overridden"]
    assert all(re.search(r"A run took \S+ s with it, and \S+ s", x) for x in remedies.values())


def test_an_op_that_reaches_no_value_is_not_blamed_and_one_that_does_joins_another_cause(project):
    project.write("""
        import lib, numpy as np, pytest, torch
        @pytest.mark.parametrize("used", [False, True])
        def test_it(used):
            y = lib.cured(torch.full((4,), 0.3))  # op
            noise = np.random.default_rng().random()  # entropy
            return y * used, noise
    """)
    entropy = marked_lines(project)["entropy"], "numpy.random.default_rng"
    flags = "--gpudet-repeat=5", "--gpudet-diagnose"
    assert found(project.run(*flags, "-k", "False").test) == ("unseeded-entropy", [entropy])
    result = project.run(*flags, "-k", "True").expect(1, "unordered-sum and unseeded-entropy")
    assert found(result.test) == (
        "unordered-sum",
        [(marked_lines(project)["op"], "lib.cured"), entropy],
    )
    assert "cures it" in result.test["sources"][0]["remedy"]


def test_two_causes_come_in_the_order_of_their_lines(project):
    project.write("""
        import lib, numpy as np, torch
        def test_it():
            noise = np.random.default_rng().random()  # entropy
            y = lib.cured(torch.full((4,), 0.3))  # op
            return y, noise
    """)
    result = project.run("--gpudet-repeat=5", "--gpudet-diagnose")
    result.expect(1, "unseeded-entropy and unordered-sum")
    lines = marked_lines(project)
    sources = [(lines["entropy"], "numpy.random.default_rng"), (lines["op"], "lib.cured")]
    assert found(result.test) == ("unseeded-entropy", sources)


def test_an_op_needs_a_fresh_process_only_if_other_tests_came_before(project):
    project.write("""
        import lib, torch
        with open("processes", "a") as file: file.write("x")
        def test_before(): pass
        def test_it(): return lib.cured(torch.full((4,), 0.3))
    """)
    flags = "--gpudet-repeat=5", "--gpudet-diagnose"
    project.run(*flags, "test_it.py::test_it").expect(1, "lib.cured, at test_it.py:4")
    assert project.read("processes") == "x"
    project.run(*flags).expect(1, "Verified: this command failed in 1 of 1 try")


def test_autotuning_is_turned_off_to_see(project):
    project.write(TUNED, "site-packages/lib.py")
    project.write("""
        import lib, torch
        def test_it():
            torch.backends.cudnn.benchmark = True
            return lib.tuned(torch.full((4,), 0.3))  # tuned
    """)
    result = project.run("--gpudet-repeat=2", "--gpudet-processes=1", "--gpudet-diagnose")
    result.expect(1, "cudnn.benchmark = False cures it: with that setting, 4 fresh processes agree")
    assert found(result.test) == (
        "process-dependent",
        [(marked_lines(project)["tuned"], "lib.tuned_conv")],
    )


def test_it_says_when_compilation_hides_the_op(project):
    project.write("""
        import itertools, torch
        turns = itertools.count()
        def backend(graph, inputs): return lambda x: [graph(x)[0] + next(turns)]
        step = torch.compile(lambda x: x.sin(), backend=backend, fullgraph=True)
        def test_it(): return step(torch.ones(2))
        def test_still_compiled(): assert step(torch.ones(2))[0] > 1
    """)
    result = project.run("--gpudet-repeat=3", "--gpudet-diagnose")
    result.expect(1, "varies is in compiled code", "1 failed, 1 passed")
    assert result.tests["test_it"]["sources"] == []
