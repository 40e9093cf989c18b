"""However a program changes files, each run finds the same ones, and the first run's stay."""

import os
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.files.disk import LARGE, picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's tools and /proc")

ON_ANY_FILE = {
    "overwrite": "Path(name).write_text(str(run))",
    "append": "with open(name, 'a') as file: file.write(str(run))",
    "edit": "with open(name, 'r+') as file: file.write(str(run))",
    "map": "x = np.memmap(name, 'u1', 'r+'); x[0] = run; del x",
    "truncate": "os.truncate(name, run)",
    "delete": "os.remove(name)",
    "replace": "Path('draft').write_text(str(run)); os.replace('draft', name)",
    "rotate": "os.rename(name, 'kept'); Path(name).write_text(str(run))",
    "rename, edit": "os.rename(name, 'new')\nwith open('new', 'r+') as file: file.write(str(run))",
    "rename, overwrite": "os.rename(name, 'new'); Path('new').write_text(str(run))",
    "edit, link": "with open(name, 'a') as file: file.write(str(run))\nos.link(name, 'best')",
    "attributes": "os.chmod(name, 0o400 + run); os.utime(name, (run, run))",
    "copy onto": "shutil.copy2('old/a', name)",
    "only later": "Path('new' if run == 1 else name).write_text(str(run))",
    "otherwise later": "os.rename(name, 'new') if run == 1 else Path(name).write_text(str(run))",
    "native": "native(name, 'a', b'%d' % run)",
    "shell": "os.system(f'echo {run} >> \"{name}\"')",
}
OTHERS = {
    "tree": "shutil.rmtree('old'); os.makedirs('old/new'); Path('old/a').write_text(str(run))",
    "folder renamed": "os.rename('old', 'new'); Path('new/deep/b').write_text(str(run))",
    "folder to file": "shutil.rmtree('old'); Path('old').write_text(str(run))",
    "file to folder": "os.remove('log'); os.mkdir('log'); Path('log/x').write_text(str(run))",
    "folder to link": "os.rename('old', 'new'); os.symlink('new', 'old')",
    "link moved": "os.remove('pointer'); os.symlink(f'step-{run}', 'pointer')",
    "both names": "for x in 'twin', 'other twin':\n with open(x, 'a') as f: f.write(str(run))",
    "outside": "os.makedirs('../elsewhere/x/y'); np.save(f'../elsewhere/x/y/{run}', 1)",
    "descriptor": """
        folder = os.open('old', os.O_RDONLY)
        os.close(os.open('big', os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=folder))
        os.rename('a', 'deep/c', src_dir_fd=folder, dst_dir_fd=folder)
        os.close(folder)
    """,
    "temporary": """
        with tempfile.NamedTemporaryFile(dir='.', delete=False) as file: file.write(b'%d' % run)
        os.replace(file.name, 'log')
        tempfile.mkdtemp(dir='old')
    """,
    "threads": """
        jobs = [threading.Thread(target=Path(x).write_text, args=[x]) for x in ('log', 'big', 'c')]
        [each.start() for each in jobs], [each.join() for each in jobs]
    """,
    "fork": """
        if not (child := os.fork()):
            os.remove('../elsewhere/far'), os._exit(0)
        os.waitpid(child, 0)
    """,
    "python child": """
        code = "import os, sys; os.remove('../else' + 'where/far'); exit('pytest' in sys.modules)"
        subprocess.run([sys.executable, '-c', code], check=True)
    """,
    "shell script": "subprocess.run('sh', input=b'rm -r old; mkdir -p x/y; echo 1 > x/y/z')",
    "shell, outside": "os.system('mv ../elsewhere/far ../elsewhere/near')",
    "shell, in its folder": "os.mkdir('../elsewhere/x'); os.system('echo 1 > ../elsewhere/x/y')",
    "folder moved by a shell": "os.system('mv old new'); os.mkdir('old'); native('old/a', 'w')",
    "folders swapped": "ctypes.CDLL(None).renameat2(-100, b'old', -100, b'../elsewhere', 2)",
    "pipe and socket": "os.mkfifo('pipe'); socket.socket(socket.AF_UNIX).bind('socket')",
    "bytecode": "os.makedirs('new/__pycache__'); Path('new/__pycache__/a.pyc').touch()",
    "renamed while open": """
        with open('draft', 'w') as file: os.rename('draft', 'old/a'), file.write(str(run))
    """,
    "with no name at first": """
        file = os.open('.', os.O_TMPFILE | os.O_WRONLY)
        os.link(f'/proc/self/fd/{file}', 'new', src_dir_fd=file, follow_symlinks=True)
    """,
    "by its descriptor": "os.fchmod(os.open('log', os.O_RDONLY), 0o600 + run)",
    "a child's output": "os.system('sh -c \"echo 1 >> /dev/stdout\" >> log')",
    "rotated, compressed": "os.rename('big', 'x'); subprocess.run(['gzip', '-n', 'x'], check=True)",
    "edited, compressed": "native('log', 'a'); subprocess.run(['gzip', '-n', 'log'], check=True)",
    "compressed, kept": "native('log', 'a'); subprocess.run(['gzip', '-nk', 'log'], check=True)",
    "compressed, begun anew": """
        os.rename('log', 'x'), subprocess.run(['gzip', '-n', 'x'], check=True), native('log', 'w')
    """,
    "odd names": "Path(os.fsdecode(b'new\\xff\\n')).write_text('1'); os.mkdir('./x//')",
    "a twin that goes": "native('twin', 'a'); os.chmod('twin', 0o600); os.remove('twin')",
    "below a file": "os.system('ln -s x log/a 2> /dev/null; mv log new')",
    "native draft": "native('draft', 'w'); os.replace('draft', 'log')",
    "native, then Python": "native('log', 'a'); os.chmod('log', 0o600)",
    "native, by the time": "native(f'picture-{run}.png', 'w')",
    "native, in its folder": "os.mkdir('../elsewhere/x'); native(f'../elsewhere/x/{run}', 'w')",
}


@pytest.mark.parametrize("name", ["log", "big", "twin", "pointer"])
@pytest.mark.parametrize("program", ON_ANY_FILE.values(), ids=ON_ANY_FILE)
def test_a_change_to_a_small_large_or_linked_file(disk, program, name):
    disk.audit(f"name = {name!r}\n{program}")


@pytest.mark.parametrize("program", OTHERS.values(), ids=OTHERS)
def test_other_changes(disk, program):
    disk.audit(program)


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("torch", "torch.save(torch.from_numpy(np.full(300_000, run)), name)"),
        ("safetensors.numpy", "safetensors.numpy.save_file({'w': np.full(3, run)}, name)"),
        ("h5py", "h5py.File(name, 'w').create_dataset('w', data=run).file.close()"),
    ],
)
def test_a_native_saver_anywhere(disk, module, call):
    pytest.importorskip(module)
    os.rename("big", "../elsewhere/model")
    disk.audit(f"import {module}\nname = '../elsewhere/model'\n{call}")


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_is_never_closed(disk, mode):
    with closing(sqlite3.connect("../elsewhere/db")) as database:
        database.executescript(f"pragma journal_mode={mode}; create table runs(number)")
    disk.audit("""
        database = sqlite3.connect('../elsewhere/db')
        database.execute('insert into runs values (?)', [run]), database.commit()
    """)
    with closing(sqlite3.connect("../elsewhere/db")) as database:
        assert database.execute("select * from runs").fetchall() == [(1,)]


def test_a_database_that_sqlite_attaches(disk):
    disk.audit("""
        sqlite3.connect(':memory:').executescript(
            "attach '../elsewhere/db' as other; create table other.runs(number)"
        )
    """)


def test_a_large_file_is_not_copied_to_be_replaced(disk):
    inode = os.stat("big").st_ino
    disk.begin()
    for _ in range(2):
        disk.run(f"assert os.stat('big').st_ino == {inode}; os.rename('log', 'big')")


def test_a_sparse_file_stays_sparse(disk):
    os.truncate("big", 2**27)
    disk.begin()
    for _ in range(2):
        disk.run("x = np.memmap('big', 'u1', 'r+'); assert not x[-1]; x[-1] = run; del x")
    disk.finish()
    assert os.stat("big").st_blocks * 512 < 2**23
    assert Path("big").read_bytes()[-1] == 1


def test_a_large_file_on_another_disk(disk):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model, notes = Path(folder, "model"), Path(folder, "notes")
        model.write_bytes(b"m" * LARGE), notes.write_text("small")
        inode = model.stat().st_ino
        disk.begin()
        for _ in range(2):
            program = """
                assert (model.stat().st_ino, notes.read_text()) == (inode, 'small')
                model.unlink(), notes.unlink(), model.write_text(str(run))
            """
            disk.run(program, model=model, notes=notes, inode=inode)
        [shelf] = [each.resolve() for each in Path(disk.guard.store.folder).glob("disk-*")]
        disk.finish()
        assert (model.read_text(), os.listdir(folder), shelf.exists()) == ("1", ["model"], False)


def test_only_what_the_first_run_adds_to_a_cache_stays_between_runs(disk, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "old")
    monkeypatch.setenv("HF_HOME", "../elsewhere")
    caches = ["old", "../elsewhere/hub", "~/.cache/huggingface", "~/.cache/numpy", "~/.nv"]
    others = ["~/.cache/my project", "../elsewhere/my run"]
    folders = [Path(each).expanduser() for each in (*caches, *others)]
    program = """
        assert [(x / '1').exists() for x in folders] == [run > 1] * 5 + [False] * 2
        for x in folders: x.mkdir(parents=True, exist_ok=True), (x / str(run)).touch()
        os.remove('old/a' if run == 1 else 'old/deep/b')
    """
    disk.begin()
    for _ in range(3):
        disk.run(program, folders=folders)
    disk.finish()
    assert [sorted(x.name for x in each.glob("[1-3]")) for each in folders] == [["1"]] * 7
    assert sorted(picture("old")) == ["1", "deep", "deep/b"]


@pytest.mark.parametrize("undo_all", [False, True])
def test_the_latest_checkpoint_by_its_ctime_stays_the_latest(disk, undo_all):
    def in_order():
        return "".join(each.stem for each in sorted(Path().glob("*.pt"), key=os.path.getctime))

    for name in "312":
        Path(f"{name}.pt").touch(), time.sleep(0.012)
    program = """
        assert in_order() == "312"
        for name in "546": Path(f"{name}.pt").touch(), time.sleep(0.012)
        os.remove("3.pt")
    """
    disk.begin(undo_all=undo_all)
    for _ in range(3):
        assert disk.run(program, in_order=in_order, time=time)
    disk.finish()
    assert in_order() == ("312" if undo_all else "12546")
