"""Audit seeded random programs while another process edits its own files in the same folders.

The disk must end as one plain run and those edits would leave it. To try a range of seeds:
`python -m tests.files.programs FIRST COUNT`.
"""

import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from pytest_gpudet._command import main
from tests.files.disk import LARGE, picture

_FILES = ["a", "b", "big", "twin", "link", "new", "d/a", "d/e/a", "n/a", "../far/a", "../far/new"]
_FOLDERS = ["d", "d/e", "n", "../far/d", "a"]
_THEIRS = ["theirs", "theirs 2", "../far/theirs"]
_STATEMENTS = [
    "Path({f!r}).write_text({t!r})",
    "with open({f!r}, 'a') as file: file.write({t!r})",
    "with open({f!r}, 'r+') as file: file.write({t!r})",
    "with open({f!r}, 'x') as file: file.write({t!r})",
    "with open({f!r}, 'w') as file: os.rename({f!r}, {g!r}), file.write({t!r})",
    "Path('draft').write_text({t!r}); os.replace('draft', {f!r})",
    "with open({f!r}, 'r+b') as file, mmap.mmap(file.fileno(), 0) as memory: memory[0] = {n}",
    "os.truncate({f!r}, {n})",
    "os.remove({f!r})",
    "os.rename({f!r}, {g!r})",
    "os.link({f!r}, {g!r}, follow_symlinks=False)",
    "os.symlink(os.path.basename({f!r}), {g!r})",
    "os.chmod({f!r}, 0o700 + {n})",
    "shutil.copy2({f!r}, {g!r})",
    "os.makedirs({d!r}, exist_ok=True)",
    "os.rmdir({d!r})",
    "os.rename({d!r}, {e!r})",
    "shutil.rmtree({d!r})",
    "shutil.copytree({d!r}, 'n', symlinks=True)",
    "native({f!r}, 'w', {t!r})",
    "native({f!r}, 'a', {t!r})",
    "shell('echo {t} >> {f}')",
    "shell('mv {f} {g}')",
    "shell('mv {d} {e}')",
    "shell('ln -sfn {t} {f}')",
    "shell('rm -rf {d}; mkdir -p {d}; echo {t} > {d}/a')",
    "shell('sed -i s/a/{t}/ {f}')",
]
_PRELUDE = """
import atexit, ctypes, mmap, os, shutil, subprocess, threading, zlib
from pathlib import Path
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
def native(name, mode, text):
    if file := libc.fopen(name.encode(), mode.encode()):
        libc.fputs(text.encode(), ctypes.c_void_p(file)), libc.fclose(ctypes.c_void_p(file))
def shell(command):
    subprocess.run(command, shell=True, stderr=subprocess.DEVNULL)
def here(statement):
    try: exec(statement)
    except (OSError, ValueError): pass
def in_a_thread(statement):
    (thread := threading.Thread(target=here, args=[statement])).start(), thread.join()
def in_a_fork(statement):
    os.waitpid(os.fork() or here(statement) or os._exit(0), 0)
def at_exit(statement):
    atexit.register(here, statement)
found = []  # a result, so that a run which finds other files fails the audit
for folder, folders, files in os.walk(".."):
    for path in (Path(folder, name) for name in folders + files if "theirs" not in name):
        is_file = path.is_file() and not path.is_symlink()
        data = path.read_bytes() if is_file else path.is_symlink() and os.readlink(path)
        found.append(zlib.crc32(repr((path, path.lstat().st_mode, data)).encode()) / 7)
found.sort()
"""
_ENDINGS = [
    "",
    'threading.Timer(0.01, here, [\'native("late", "a", "thread")\']).start()',
    "subprocess.Popen('sleep 0.02; echo child >> late', shell=True)",
]


def _program(rng):
    lines = []
    for _ in range(rng.randint(1, 12)):
        (f, g), (d, e) = rng.sample(_FILES, 2), rng.sample(_FOLDERS, 2)
        words = {"t": f"text{rng.randrange(99)}", "n": rng.randrange(64)}
        how = rng.choice(["here", "here", "in_a_thread", "in_a_fork", "at_exit"])
        lines.append(f"{how}({rng.choice(_STATEMENTS).format(f=f, g=g, d=d, e=e, **words)!r})")
    return "\n".join([_PRELUDE, *lines, rng.choice(_ENDINGS)])


def _lay_out(top):
    for name in ("a", "b", "d/a", "d/e/a", "../far/a", "../far/d/a", "theirs"):
        (path := Path(os.path.normpath(top / "work" / name))).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(f"data in {name}\n")
    (top / "work/big").write_bytes(b"a\n" + bytes(LARGE))
    os.link(top / "work/b", top / "work/twin")
    os.symlink("../far/a", top / "work/link")


def _edit(folder, rng):
    """Make one change to a file that is not the program's."""
    path, text = folder / rng.choice(_THEIRS), str(rng.random())
    if (how := rng.randrange(4)) == 0:
        path.unlink(missing_ok=True)
    elif how == 1:
        (draft := path.with_name("theirs.draft")).write_text(text)
        draft.replace(path)
    else:
        with path.open("a" if how == 2 else "w") as file:
            file.write(text)


def check(seed, root):
    """Return what went wrong, if anything."""
    (script := root / "program.py").write_text(_program(random.Random(seed)))
    audited, plain, log = root / "audited", root / "plain", root / "log"
    _lay_out(audited), _lay_out(plain)
    if not (audit := os.fork()):
        os.chdir(audited / "work")
        os.environ["XDG_STATE_HOME"] = str(root / "state")
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
        status = main(["--seed=1", "--repeat=2", "--devices=cpu", str(script)])
        sys.stdout.flush()
        os._exit(status)
    rng, edits = random.Random(seed), 0
    while not (ended := os.waitpid(audit, os.WNOHANG))[0]:
        _edit(audited / "work", rng)
        edits += 1
        time.sleep(0.01)
    # Reading its output waits for a child that outlives it.
    subprocess.run(
        [sys.executable, "-S", script], cwd=plain / "work", capture_output=True, check=True
    )
    rng = random.Random(seed)
    for _ in range(edits):
        _edit(plain / "work", rng)
    ours, expected = (picture(each, times=False).items() for each in (audited, plain))
    if ended[1] or ours != expected or os.listdir(root / "state/gpudet"):
        program = script.read_text().removeprefix(_PRELUDE)
        return f"seed {seed}: {sorted(ours ^ expected, key=str)}{program}\n{log.read_text()}"
    return None


if __name__ == "__main__":
    first, count, failures = int(sys.argv[1]), int(sys.argv[2]), 0
    for name in ("_command.plugin", "_command.settings", "_files.guard", "_harness.protocol"):
        import_module(f"pytest_gpudet.{name}")  # so that no fork has to
    gc.freeze()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as root:
            if problem := check(seed, Path(root)):
                failures += 1
                print(problem, flush=True)
    print(f"{count - failures} of {count} programs left the disk as one plain run does")
    sys.exit(bool(failures))
