"""Races so small that repeats alone rarely show them. The line to blame names its test."""

CUPY = """
    import cupy, cupyx, pytest
    pytestmark = pytest.mark.parametrize("fixed", [False, True], ids=["faulty", "fixed"])

    def test_no_wait_before(fixed):
        x, side = cupy.random.random(64) * 2, cupy.cuda.Stream(non_blocking=True)
        if fixed:
            side.wait_event(cupy.cuda.get_current_stream().record())
        with side:
            y = x + 1  # no_wait_before
        side.synchronize()
        return y

    def test_no_wait_after(fixed):
        x, side = cupy.random.random(64), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        with side:
            y = x + 1
        if fixed:
            side.synchronize()
        z = y * 3  # no_wait_after
        return z

    def test_early_read(fixed):
        host = cupyx.empty_pinned(64)
        x = cupy.random.random(64) * 2
        x.get(out=host, blocking=False)
        if fixed:
            cupy.cuda.get_current_stream().synchronize()
        copy = host + 0  # early_read
        return copy

    def test_early_free(fixed):
        x, side = cupy.random.random(64), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        with side:
            y = x + 1
        if fixed:
            side.synchronize()
        del x  # early_free
        others = [cupy.full(64, 7.0) for _ in range(3)]
        cupy.cuda.Device().synchronize()
        return y, others

    def test_only_passed(fixed):
        x, host = cupy.random.random(64), cupyx.zeros_pinned(64)
        cupy.cuda.Device().synchronize()
        side = cupy.cuda.Stream(non_blocking=True)
        x.get(stream=side, out=host, blocking=False)
        if fixed:
            side.synchronize()
        copy = host + 0  # only_passed
        side.synchronize()
        return copy

    def test_in_place(fixed):
        x, side = cupy.random.random(64), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        x += 5
        if fixed:
            side.wait_event(cupy.cuda.get_current_stream().record())
        with side:
            y = x + 1  # in_place
        cupy.cuda.Device().synchronize()
        return y
"""

PYTORCH = """
    import pytest, torch
    pytestmark = pytest.mark.parametrize("fixed", [False, True], ids=["faulty", "fixed"])

    def on_the_side(wait_before, wait_after):
        x, side = torch.randn(64, device="cuda") * 2, torch.cuda.Stream()
        if wait_before:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x + 1  # no_wait_before
        if wait_after:
            torch.cuda.current_stream().wait_stream(side)
        z = y * 3  # no_wait_after
        torch.cuda.synchronize()
        return z

    def test_no_wait_before(fixed): return on_the_side(fixed, True)
    def test_no_wait_after(fixed): return on_the_side(True, fixed)

    def test_early_read(fixed):
        host = (torch.randn(64, device="cuda") * 2).to("cpu", non_blocking=True)
        if fixed:
            torch.cuda.synchronize()
        copy = host.numpy() + 0  # early_read
        return copy

    def test_staging_reused(fixed):
        staging, parts = torch.zeros(64).pin_memory(), []
        for i in range(3):
            staging.fill_(i)  # staging_reused
            parts.append(staging.to("cuda", non_blocking=True))
            if fixed:
                torch.cuda.synchronize()
        return torch.stack(parts)

    def test_early_free(fixed):
        x, side = torch.randn(64, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x + 1
        if fixed:
            x.record_stream(side)
        del x  # early_free
        other = torch.full((64,), 7.0, device="cuda")
        torch.cuda.synchronize()
        return y, other
"""
