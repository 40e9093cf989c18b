"""The command on whole training jobs."""

import pytest

ENDLESS = """
    import itertools, queue, sys, threading, numpy as np, torch
    def main(odd_step):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        torch.save(model.state_dict(), "start.pt")
        for step in itertools.count(1):
            rng = np.random.default_rng(None if step == odd_step else step)
            model(torch.tensor(rng.normal(size=4)).float()).square().backward()
            optimizer.step()
    if not sys.argv[1:]:
        threading.Thread(target=queue.Queue().get).start()
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
"""
RANKS = """
    import os, sys, torch
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    wrapper = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    print(f"the site says {sys.marked}")  # in one piece, since both ranks write at once
    for step in range(1, 1000):
        (wrapper if step < 3 else model)(torch.ones(4) * int(os.environ["RANK"])).backward()
        optimizer.step()
"""


def test_a_job_without_end_is_audited_and_diagnosed_in_its_first_steps(project):
    pytest.importorskip("torch")
    project.write(ENDLESS, "train.py")
    project.shell("gpudet --steps=20 --repeat=2 --processes=0 train.py").expect(
        0,
        "2 runs gave the same bits in the 2 parameters of Linear, at each of 20 steps, "
        "in start.pt, and in model (",
    )
    project.shell("gpudet --steps 20 train.py 3").expect(
        1,
        "seed.\n\n  The first difference is after optimizer step 3 (train.py:10), in the 2 param",
        "Cause: unseeded-entropy, from train.py:8",
        "--steps=3 train.py 3\n  Verified",
    )


def test_each_rank_has_its_steps_and_replicas_must_agree(project):
    pytest.importorskip("torch")
    project.write(RANKS, "train.py")
    project.write("import sys\nsys.marked = 'mine'", "site/sitecustomize.py")
    launch = "--repeat=1 --processes=0 -m torch.distributed.run --nproc-per-node=2 --nnodes=1"
    launch += " --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 train.py"
    env = {"PYTHONPATH": "site", "GLOO_SOCKET_IFNAME": "lo"}
    project.shell(f"gpudet --steps=2 --report=report.json {launch}", env).expect(
        0, "the site says mine", "Linear, at each of 2 steps on 2 ranks"
    )
    project.shell(f"gpudet --steps=4 {launch}", env).expect(
        1, "ranks 0 and 1 differ after optimizer step 3, in 1 of the 2 parameters of Linear: weight"
    )


def test_the_line_of_a_fault_is_found_within_a_rank(project):
    project.write("""
        import os, subprocess, sys
        subprocess.run([sys.executable, "rank.py"], env={**os.environ, "RANK": "0"}, check=True)
    """, "launch.py")  # fmt: skip
    project.write("""
        import random, pytest_gpudet
        pytest_gpudet.record("x", random.Random().random())
    """, "rank.py")  # fmt: skip
    project.shell("gpudet launch.py").expect(1, "Cause: unseeded-entropy, from rank.py:2")


def test_timings_are_no_results(project):
    project.write("""
        import multiprocessing, time, numpy as np
        multiprocessing.set_start_method("spawn")
        start, w = time.time(), np.ones(4)
        metrics = {"seconds": time.time() - start}
    """, "train.py")  # fmt: skip
    project.shell("gpudet --repeat=2 --processes=0 train.py").expect(
        0,
        "2 runs gave the same bits in w ",
        "left out start (it is a timestamp)",
    )


def patched(project, patch, arguments):
    """Run the command in a Python that has first executed `patch`."""
    project.write(f"{patch}\nfrom pytest_gpudet._command import main\nexit(main())", "audit.py")
    return project.shell(f"python audit.py {arguments}")


def test_progress_counts_the_planned_runs_apart_from_all_others(project):
    project.write("import time, numpy as np\nstart, w = time.time(), np.ones(4)", "train.py")
    patch = "from pytest_gpudet._report.progress import Progress as P\n"
    patch += "P.show = lambda self, text, started: print(text)"
    lines = patched(project, patch, "--repeat=3 --processes=0 train.py").output.splitlines()
    assert [x for x in lines if " of " in x] == [f"train.py: run {n} of 3" for n in (1, 2, 3)]
    assert "train.py: extra run 1, to identify timings and scratch memory" in lines


def test_a_later_run_may_take_as_long_as_the_first_suggests(project):
    project.write("import time, numpy as np\ntime.sleep(2)\nw = np.ones(4)", "train.py")
    patch = "from pytest_gpudet._command import plugin\n"
    patch += "from pytest_gpudet._harness.runners import fresh_process\n"
    patch += "fresh_process.LEAST_PATIENCE = plugin._LONG = 0"
    patched(project, patch, "--repeat=1 --budget=0 train.py").expect(0, "Expect 1 more run, or up")


@pytest.mark.parametrize(
    ("flags", "text", "status", "message"),
    [
        ("", "MEAN = np.array([0.4, 0.5])", 3, "but settings and constants: MEAN."),
        ("--repeat=1", "w = np.ones(4)", 3, "only one run"),
        ("--repeat=1 --report=r.json", "w = np.ones(4)", 0, "nothing was compared, since there"),
        ("--steps=2", "w = np.ones(4)", 0, "--steps had no effect"),
        ("--steps=0", "", 2, "--steps takes a whole number"),
        ("--budget=0", "np.save('w.npy', np.random.default_rng().random(2))", 1, "w.npy (train"),
        ("", "np.save(f'w-{time.time_ns()}.npy', np.ones(2))", 0, "the same bits in w-1"),
    ],
)
def test_what_a_pass_needs(project, flags, text, status, message):
    project.write(f"import time, numpy as np\n{text}", "train.py")
    project.shell(f"gpudet --processes=0 {flags} train.py").expect(status, message)
