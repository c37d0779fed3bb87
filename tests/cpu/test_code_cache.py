"""No state of the disk cache crashes a process or runs wrong code."""

import os
import shutil

import pytest

import gemmsmith as gs
from gemmsmith.core import code_cache
from tests.support import output_of, posix_only, run_python, start_python

PRODUCT = """
a = np.arange(35, dtype=np.float32).reshape(5, 7)
assert (gs.Gemm(a.T, activation="abs")(a) == a @ a.T).all()
"""
CODE = bytes(range(200))


def entry_for(description, version=b"1"):
    return code_cache.Entry("cpu", version, description)


def files(folder):
    """Each file's identity, which changes when it is written again."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_four_processes_start_on_one_empty_cache_and_a_fifth_compiles_nothing(folder):
    for process in [start_python(PRODUCT) for _ in range(4)]:
        output_of(process)
    written = files(folder)
    run_python(PRODUCT)
    assert files(folder) == written != {}
    assert {path.suffix for path in written} == {".o"}
    assert os.name == "nt" or all(path.stat().st_mode & 0o077 == 0 for path in [folder, *folder.rglob("*")])


def test_no_code_is_specific_to_a_shape(folder):
    run_python("""
        import os, pathlib
        folder = pathlib.Path(os.environ["GEMMSMITH_CACHE_DIR"])
        kernel = gs.Gemm(np.ones((99, 99), "f")).explain(np.ones((99, 99), "f")).chosen

        def count_after(*shapes):
            for m, n, k in shapes:
                gs.Gemm(np.ones((k, n), "f"), kernel=kernel)(np.ones((m, k), "f"))
            return len(list(folder.rglob("*.o")))

        enough = count_after((3, 5, 7), (300, 300, 3000))
        assert count_after(*((m, 3 * m + 1, 7 * m) for m in range(2, 99))) == enough
    """)


def test_a_killed_writer_then_damaged_entries(folder):
    killed = start_python("import os; os.replace = lambda *paths: os._exit(9)" + PRODUCT)
    killed.communicate()
    assert killed.returncode == 9
    run_python(PRODUCT)
    entries = sorted(folder.rglob("*.o"))
    contents = [path.read_bytes() for path in entries]
    for index, path in enumerate(entries):
        path.write_bytes(contents[index - 1] if index % 2 else contents[index][:-100])
    run_python(PRODUCT)
    assert [path.read_bytes() for path in entries] == contents


@posix_only
def test_a_full_disk(folder):
    run_python(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))" + PRODUCT,
        PYTHONDONTWRITEBYTECODE=1,
    )
    assert not files(folder)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes() + b"\0"),
        lambda path: path.write_bytes(path.read_bytes().replace(CODE, CODE[::-1])),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["empty", "short", "long", "altered", "a folder", "folder removed"],
)
def test_a_damaged_entry_is_a_miss(damage, folder):
    entry = entry_for("unit")
    entry.write(CODE)
    assert entry.read() == CODE
    damage(*files(folder))
    assert entry.read() is None
    entry.write(CODE)


def test_a_folder_that_cannot_be_made_or_written(folder):
    folder.write_text("a file, where the folder should be")
    entry_for("unit").write(CODE)
    assert entry_for("unit").read() is None
    folder.unlink()
    entry_for("unit").write(CODE)
    (folder / "cpu").chmod(0o500)
    entry_for("another").write(CODE)
    assert entry_for("unit").read() == CODE


@posix_only
@pytest.mark.parametrize("setting", [None, "~nobody-of-this-name/cache"])
def test_a_user_with_no_home_runs_without_a_cache(setting):
    homeless = """
import pwd
from gemmsmith.core.tuning import TuningFile
pwd.getpwuid = {}.__getitem__
assert TuningFile("card", "driver", 1, str).entries() == {}
"""
    run_python(homeless + PRODUCT, HOME=None, XDG_CACHE_HOME=None, GEMMSMITH_CACHE_DIR=setting)


def test_another_versions_entries_are_not_used(folder):
    entry_for("unit").write(CODE)
    assert entry_for("unit", version=b"2").read() is None


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "folder"])
def test_each_release_runs_its_own_code(zipped, folder, tmp_path):
    def release(answer):
        root = tmp_path / f"release{answer}"
        compiled = shutil.ignore_patterns("__pycache__")
        shutil.copytree(gs.__path__[0], root / "gemmsmith", ignore=compiled)
        (root / "gemmsmith" / "anywhere.py").write_text(f"ANSWER = {answer}")
        return shutil.make_archive(str(root), "zip", root) if zipped else root

    # The unit's description stays the same, while the code generated for it changes.
    program = """
        import ctypes, dataclasses
        from gemmsmith.anywhere import ANSWER
        from gemmsmith.cpu.compiler import ir, jit
        from gemmsmith.cpu.isa.generic import GENERIC

        @dataclasses.dataclass(frozen=True)
        class Answer:
            isa, exports = GENERIC, ("answer",)

            def build(self, module):
                with module.function("answer", result=ir.I32, exported=True):
                    ir.give(ir.constant(ir.I32, ANSWER))

        print(ctypes.CFUNCTYPE(ctypes.c_int32)(jit.load(Answer())["answer"])())
    """
    assert [run_python(program, PYTHONPATH=release(answer)) for answer in (2, 3)] == ["2", "3"]


def test_another_cpus_entries_are_not_used(folder):
    run_python(PRODUCT)
    native = files(folder)
    run_python(PRODUCT, GEMMSMITH_MAX_ISA="generic")
    has_its_own_kernels = not gs.kernels()[0].name.startswith("generic")
    assert (files(folder).items() > native.items()) == has_its_own_kernels


@posix_only
def test_code_from_a_folder_that_others_can_write_is_not_used(folder, monkeypatch):
    entry_for("unit").write(CODE)
    (folder / "cpu").chmod(0o777)
    assert entry_for("unit").read() is None
    (folder / "cpu").chmod(0o700)
    assert entry_for("unit").read() == CODE
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert entry_for("unit").read() is None


def test_the_size_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(code_cache, "MOST_BYTES", 2000)
    for index in range(50):
        entry_for(f"unit {index}").write(CODE)
    assert 0 < sum(path.stat().st_size for path in files(folder)) <= 2000
