"""Start pytest by forking an interpreter that has imported it, since imports are most of a run.

Run as a program, this file is that interpreter. It reads a request from each line of its input.
"""

import atexit
import functools
import gc
import importlib
import json
import os
import runpy
import select
import subprocess
import sys
import tempfile


def run(arguments, cwd, env, *, imported, timeout):
    """Run pytest where the modules `imported` are loaded. Return its exit status and output."""
    server = _server(tuple(imported))
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="backslashreplace") as output:
        print(json.dumps([arguments, str(cwd), env, output.name]), file=server.stdin, flush=True)
        try:
            if not select.select([server.stdout], [], [], timeout)[0]:
                raise TimeoutError(output.read())
            return int(server.stdout.readline()), output.read()
        except BaseException:
            os.killpg(server.pid, 9)
            _server.cache_clear()
            raise


@functools.cache
def _server(imported):
    server = subprocess.Popen(
        [sys.executable, "-P", __file__, *imported],
        env={name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    atexit.register(server.communicate)
    return server


def _serve():
    """Return in each child, with its request."""
    gc.disable()
    for name in ("pytest_gpudet.plugin", "pytest_gpudet._harness.protocol", *sys.argv[1:]):
        importlib.import_module(name)
    gc.freeze()  # or each child would go through all of it, as it ends
    gc.enable()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become_pytest(arguments, cwd, env, output):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [os.path.abspath(x) for x in env.get("PYTHONPATH", "").split(os.pathsep) if x]
    if "numpy.random" in sys.modules:  # as unseeded as in a new process
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    sys.argv[1:] = arguments
    runpy.run_module("pytest", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _become_pytest(*_serve())
