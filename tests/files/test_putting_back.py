"""However a program changes files, each run finds the same ones, and the first run's stay."""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from pytest_gpudet._files.store import SMALL
from tests.files.disk import picture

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
    "native draft": "native('draft', 'w'); os.replace('draft', 'log')",
    "native, then Python": "native('log', 'a'); os.chmod('log', 0o600)",
    "native, by the time": "native(f'picture-{run}.png', 'w')",
    "native, in its folder": "os.mkdir('../elsewhere/x'); native(f'../elsewhere/x/{run}', 'w')",
}


@pytest.mark.parametrize("name", ["log", "big", "twin", "pointer"])
@pytest.mark.parametrize("program", ON_ANY_FILE.values(), ids=ON_ANY_FILE)
def test_a_change_to_a_small_large_or_linked_file(disk, program, name):
    disk.audit(f"name = {name!r}\n{program}")
    if Path("twin").exists() and "rename" not in program and "replace" not in program:
        assert os.path.samefile("twin", "other twin")


def test_a_draft_that_native_code_wrote_outside_is_not_brought_back(disk):
    disk.audit(OTHERS["native draft"].replace("'draft'", "'../../draft'"))
    assert not Path("../../draft").exists()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("program", OTHERS.values(), ids=OTHERS)
def test_other_changes(disk, program):
    disk.audit(program)


def test_native_code_in_a_folder_among_the_arguments(disk):
    disk.audit("native('../elsewhere/far', 'a')", "--out=../elsewhere")


@pytest.mark.parametrize(
    ("module", "call"),
    [
        ("torch", "torch.save(torch.full([300_000], 1.0 * run), name)"),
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


def test_what_a_run_leaves_open_is_written_out_and_then_writes_nowhere(disk):
    files = []
    disk.begin()
    for run in "123":
        program = """
            files.append(open('log', 'a'))
            for file in files: file.write(run)
            packed = gzip.open('packed.gz', 'wb')
            packed.write(run.encode())
        """
        disk.run(program, files=files, run=run)
    disk.finish()
    for file in files:
        file.write("late"), file.close()
    assert Path("log").read_text() == "log\n1"
    assert disk.names["gzip"].decompress(Path("packed.gz").read_bytes()) == b"1"


def test_a_large_file_is_not_copied_to_be_overwritten(disk):
    inode = os.stat("big").st_ino
    disk.begin()
    for _ in range(2):
        disk.run("inode = os.stat('big').st_ino; Path('big').write_text('new')")
        assert disk.names["inode"] == inode
        assert os.stat(f"{disk.guard.folder}/originals{os.path.abspath('big')}").st_ino == inode


def test_a_large_file_that_the_program_fails_to_open_stays(disk):
    before = picture(".")["big"]
    disk.begin()
    disk.run("""
        try: open('big', 'w', opener=lambda *given: 1 / 0)
        except ZeroDivisionError: pass
    """)
    disk.finish()
    assert picture(".")["big"] == before


def test_a_large_file_on_another_disk(disk):
    if not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model = Path(folder, "model")
        model.write_bytes(b"m" * 2 * SMALL)
        inode = model.stat().st_ino
        disk.begin()
        for run in "12":
            disk.run("inode = model.stat().st_ino; model.write_text(run)", model=model, run=run)
            assert disk.names["inode"] == inode
        [shelf] = [each.resolve() for each in Path(disk.guard.folder).glob("disk-*")]
        disk.finish()
        assert (model.read_text(), shelf.exists()) == ("1", False)


def test_caches_and_bytecode_are_left_alone(disk, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", "kernels")
    caches = ["__pycache__", "kernels", "~/.cache/huggingface", "~/.cache/numpy", "~/.nv"]
    folders = [Path(each).expanduser() for each in (*caches, "~/.cache/my project")]
    disk.begin()
    for run in "12":
        program = "for x in folders: x.mkdir(parents=True, exist_ok=True), (x / run).touch()"
        disk.run(program, folders=folders, run=run)
    disk.finish()
    assert [len(os.listdir(each)) for each in folders] == [2, 2, 2, 2, 2, 1]
