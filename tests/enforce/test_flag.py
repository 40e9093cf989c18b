"""--gpudet-enforce and the command's --enforce, on code that has not been edited."""

import pytest

pytest.importorskip("torch")

MODELS = """
    import pytest, torch, torch.nn.functional as F
    from torch import nn
    torch.set_num_threads(1)

    def gradients(model, loss):
        loss.backward()
        return loss, [each.grad for each in model.parameters()]

    def test_segformer():
        from transformers import SegformerConfig, SegformerForSemanticSegmentation
        sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
        model = SegformerForSemanticSegmentation(SegformerConfig(decoder_hidden_size=8, **sizes))
        images, labels = torch.randn(3, 3, 32, 32), torch.randint(2, (3, 32, 32))
        return gradients(model, model(images, labels=labels).loss)

    def test_spatial_transformer():
        model = nn.ModuleList([nn.Conv2d(1, 2, 3), nn.Linear(18, 6)])
        features = model[0](torch.randn(2, 1, 12, 12))
        theta = model[1](F.adaptive_avg_pool2d(features, 3).flatten(1)).view(2, 2, 3)
        grid = F.affine_grid(theta, features.shape, False)
        return gradients(model, F.grid_sample(features, grid, align_corners=False).square().mean())

    def test_ctc():
        model, targets = nn.Linear(4, 5), torch.randint(1, 5, (2, 30))
        log_probs = model(torch.randn(230, 2, 4)).log_softmax(2)
        return gradients(model, F.ctc_loss(log_probs, targets, [230, 200], [30, 20]))
"""
AUDIT = "--gpudet-audit", "--gpudet-shake=atomics", "--gpudet-processes=0"


@pytest.mark.parametrize("model", ["segformer", "spatial_transformer", "ctc"])
def test_a_model_fails_the_shaken_audit_and_passes_it_with_the_flag(project, model):
    if model == "segformer":
        pytest.importorskip("transformers")
    project.write(MODELS)
    failed = project.run(*AUDIT, "-k", model).expect(1)
    assert failed.test["cause"] == "unordered-sum"
    assert all(" emulated runs agree" in each["remedy"] for each in failed.test["sources"])
    project.run(*AUDIT, "-k", model, "--gpudet-enforce").expect(0, "1 passed")


def test_it_reaches_imports_fixtures_plain_tests_children_and_the_reproduce_command(project):
    project.write("""
        import subprocess, sys, pytest, torch
        def put(): return torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        at_import = torch.are_deterministic_algorithms_enabled()

        @pytest.fixture(scope="session")
        def wide(): return torch.are_deterministic_algorithms_enabled(), put()
        def test_plain(wide): assert at_import and wide[0]
        def test_child():
            code = "import torch; assert torch.are_deterministic_algorithms_enabled()"
            subprocess.run([sys.executable, "-c", code], check=True)
        def test_fails(): assert 0
    """)
    result = project.run("--gpudet-enforce").expect(1, "1 failed, 2 passed")
    assert "--gpudet-enforce" in result.tests["test_fails"]["reproduce"]


PROGRAM = """
    import torch, torch.nn.functional as F
    torch._C._set_deterministic_algorithms(False)
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 3, 8, 8))
    logits = F.interpolate(weight, scale_factor=4, mode="bilinear")
    F.cross_entropy(logits, torch.randint(3, (4, 32, 32))).backward()
    gradient = weight.grad
"""
SHAKEN = "gpudet --seed=1 --processes=0 --budget=900 --shake=atomics"


def test_a_program_is_not_advised_the_mode_that_would_crash_it(project):
    project.write(PROGRAM, "train.py")
    project.shell(f"{SHAKEN} train.py").expect(
        1,
        "(True) is not enough, since it raises an error for aten.nll_loss2d_forward.",
        "gpuops.torch.enforce() cures it",
        "also passes with torch.use_deterministic_algorithms(True, warn_only=True)",
    )
    project.shell(f"{SHAKEN} --enforce train.py").expect(0)


def test_a_cure_is_tried_on_the_whole_program_and_not_only_up_to_the_step_that_differed(project):
    program = """
        import torch
        weight = torch.nn.Parameter(torch.randn(9))
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for _ in range(3):
            (weight.gather(0, torch.arange(900) % 9) * torch.randn(900)).sum().backward()
            optimizer.step()
        torch.histc(weight.detach())
    """
    project.write(program, "train.py")
    result = project.shell(f"{SHAKEN} train.py").expect(1, "gpuops.torch.enforce() cures it")
    result.expect(1, "is not enough: with it, the run still raises RuntimeError")


def test_it_reaches_the_ranks_of_a_program(project):
    program = """
        import torch
        assert torch.are_deterministic_algorithms_enabled()
        weight = torch.nn.Parameter(torch.ones(2))
        weight.put(torch.tensor([0]), torch.ones(1)).sum().backward()
        torch.optim.SGD([weight], lr=0.1).step()
    """
    project.write(program, "train.py")
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    local = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    flags = "--seed=1 --processes=0 --repeat=2 --enforce"
    project.shell(f"gpudet {flags} {launcher} {local} train.py").expect(0)
