"""A program that forgets to seed a global generator."""

import pytest

HEAD = "import random\nimport numpy as np\n"


@pytest.mark.parametrize(
    ("text", "generator", "line"),
    [
        ("random.seed(0)\nrows = np.random.permutation(100)[:10] / 7", "numpy.random", 4),
        ("w = np.random.rand(3)\nnp.random.seed(0)\nx = w + np.random.rand(3)", "numpy.random", 3),
        ("np.random.seed(0)\nx = np.random.rand(9)\nrandom.shuffle(x)", "random", 5),
        ("name = str(np.random.rand())\nx = np.ones(2) * random.random()", "random", 4),
    ],
    ids=["never", "too late", "the other one", "after an idle draw"],
)
def test_it_fails_with_the_generator_and_the_line(project, text, generator, line):
    project.write(HEAD + text, "train.py")
    source = "Python's `random` module" if generator == "random" else generator
    result = project.shell("gpudet train.py").expect(
        1,
        f"Cause: unseeded-entropy, from train.py:{line}\n",
        f"draws from {source} without seeding",
        f"Call {generator}.seed(...)",
        "Reproduce: gpudet train.py\n  Verified",
    )
    assert "base seed" not in result.output


def test_only_the_first_value_comes_before_the_cause_in_full(project):
    project.write(HEAD + "a = np.random.rand(3)\nb, c = a * 2, a * 3", "train.py")
    result = project.shell("gpudet train.py").expect(1, "Other values that differ: b, c\n")
    assert result.output.count("elements differ") == 1


def test_a_model_that_is_made_before_the_seed(project):
    pytest.importorskip("torch")
    project.write("""
        import torch
        model = torch.nn.Linear(4, 1)
        torch.manual_seed(0)
        y = model(torch.randn(4))
    """, "train.py")  # fmt: skip
    project.shell("gpudet train.py").expect(1, "from train.py:2", "Call torch.manual_seed(...)")


def test_another_librarys_call_on_the_line_is_not_named(project):
    text = "np.random.seed(0)\nx = np.random.rand(3) + random.random()"
    project.write(HEAD + text, "train.py")
    result = project.shell("gpudet train.py").expect(1, "from train.py:4", "Call random.seed(")
    assert "numpy.random.rand," not in result.output


WRITES = """
    import pathlib, random, sys, time
    import joblib, numpy as np
    def train(x):
        {}
    def main():
        x, start = np.arange(9) / 7, time.time()
        train(x)
    main()
"""


@pytest.mark.parametrize(
    "line",
    [
        "y = np.random.permutation(x); pathlib.Path('out.txt').write_text(str(y))",
        "y = np.random.permutation(x); sys.f = open('out.txt', 'w'); print(y, file=sys.f)",
        "joblib.dump(np.random.default_rng().permutation(x), 'out.txt')",
    ],
    ids=["by hand", "left open", "by joblib"],
)
def test_a_result_that_is_only_written_to_a_file(project, line):
    pytest.importorskip("joblib")
    project.write(WRITES.format(line), "train.py")
    project.shell("gpudet train.py").expect(1, "unseeded-entropy, from train.py:4\n", "  out.txt")


def test_a_log_that_varies_is_named_and_is_no_fault(project):
    pytest.importorskip("joblib")
    line = "pathlib.Path(f'log-{sys.argv[2]}').write_text(f'{time.time_ns()} {random.random()}')"
    project.write(WRITES.format(line), "train.py")
    result = project.shell("gpudet train.py --token hunter2abc")
    assert "hunter2" not in result.expect(0, "left out log-<hidden> (its bytes differ").output


def test_a_random_name_beside_saved_results_is_no_fault(project):
    text = (
        "np.save('w', np.ones(3) / 7)\nwith open('name', 'w') as f: print(random.random(), file=f)"
    )
    project.write(HEAD + text, "train.py")
    project.shell("gpudet train.py").expect(0, "left out name (")


def test_the_saved_state_of_an_unused_generator_is_no_result(project):
    text = "np.savez('last', w=np.ones(3) / 7, a=np.random.get_state()[1], b=random.getstate()[1])"
    project.write(HEAD + text, "train.py")
    project.shell("gpudet train.py").expect(0, "a generator that the program never draws from")
    project.write(
        f"{HEAD}x = np.random.default_rng(np.random.get_state()[1]).random(3)", "train.py"
    )
    project.shell("gpudet train.py").expect(1, "Cause: unseeded-entropy")


def test_a_draw_that_reaches_no_result_is_no_fault(project):
    project.write(f"{HEAD}name = f'run-{{random.random()}}'\nx = np.ones(3) / 7", "train.py")
    result = project.shell("gpudet train.py").expect(0, "6 runs gave", "what it prints may")
    assert "seed it" not in result.output


@pytest.mark.parametrize("flags", ["--seed=1", "--trace=t"])
def test_it_is_only_a_note_where_we_were_asked_to_seed(project, flags):
    project.write(f"{HEAD}x = np.random.rand(3)", "train.py")
    project.shell(f"gpudet {flags} train.py").expect(0, "numpy.random, which it does not seed")


def test_a_seed_from_the_process_id_gets_its_line(project):
    source = "log = f'{os.getpid()}.log'\nx = numpy.random.default_rng(os.getpid()).random(3)"
    project.write(f"import os, numpy\n{source}", "train.py")
    project.shell("gpudet --seed=1 train.py").expect(1, "process-dependent, from train.py:3")
