"""Nothing that the plugin does breaks CuPy's capture of a CUDA graph."""

SUITE = """
    import os, time, cupy, pytest
    from pytest_gpudet import assert_same_bits, record
    pytestmark = pytest.mark.deterministic(repeats=4)

    def captured(within=lambda y: None):
        x, stream = cupy.ones(8), cupy.cuda.Stream(non_blocking=True)
        y = cupy.multiply(x, 2)
        cupy.cuda.Device().synchronize()
        try:
            stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            within(y)  # while another stream is current
            with stream:
                cupy.multiply(x, 3, out=y)
                within(y)
            graph = stream.end_capture()
        except RuntimeError:
            open("broken", "w").close()
            raise
        graph.launch(stream)
        stream.synchronize()
        return y
"""


def test_contention_and_values_do_not(project):
    project.write(
        SUITE
        + """
    def test_contention(): return captured(lambda y: time.sleep(0.05))
    def test_record():
        def within(y):
            with pytest.raises(Exception, match="cannot compare y: a CUDA graph is being captured"):
                record("y", y)
        return captured(within)
    """
    )
    assert "could not" not in project.run("--gpudet-shake=contention").expect(0, "2 passed").output


def test_tracing_does_not(project):
    project.write(
        SUITE
        + """
    def test_it():
        x, stream = cupy.ones(8), cupy.cuda.Stream(non_blocking=True)
        y = captured()
        stream.begin_capture()
        try:
            x = y
        finally:
            try: stream.end_capture()
            except RuntimeError: open("broken", "w").close()
        return y, os.listdir(os.path.dirname(os.__file__))[:5]
    """
    )
    project.run("--gpudet-diagnose", "--gpudet-shake=listing").expect(1, "Cause: listing-order")
    assert not (project.path / "broken").exists()
