import errno
import os
import shutil
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from handmade import python

import plait
from plait.base import disk

KEY, OTHER = disk.key("one"), disk.key("other")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "a" / "cache"))
    return tmp_path / "a" / "cache"


@pytest.mark.parametrize("data", [b"", b"code", bytes(range(256)) * 4096], ids=len)
def test_what_is_written_is_read(data):
    assert disk.read(KEY) is None
    disk.write(KEY, data)
    assert disk.read(KEY) == data
    assert disk.read(OTHER) is None
    assert os.listdir(disk.folder()) == [KEY]


def test_keys_tell_parts_apart():
    parts = [(), ("",), ("", ""), ("ab", "c"), ("a", "bc"), ("abc",), ("../x",), ("\udcff",)]
    keys = {disk.key(*each) for each in parts}
    assert len(keys) == len(parts)
    assert all(key.isalnum() for key in keys)


def test_keys_follow_the_compilers_source_but_not_its_place(tmp_path):
    copy = tmp_path / "copy" / "plait"
    shutil.copytree(Path(plait.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))

    def key(package):
        script = f"""
            import sys
            sys.path.insert(0, {str(package.parent)!r})
            from plait.base import disk
            print(disk.key("one"))
        """
        return python(script)

    before = key(copy)
    moved = copy.parent.rename(tmp_path / "moved") / "plait"
    assert key(moved) == before
    with open(moved / "base" / "dag.py", "a") as file:
        file.write("\n")
    assert key(moved) != before


def test_the_variable_is_read_at_each_use(tmp_path, monkeypatch):
    disk.write(KEY, b"code")
    monkeypatch.setenv("PLAIT_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert disk.read(KEY) is None


@pytest.mark.skipif(sys.platform != "linux", reason="the default folder is the system's")
def test_the_default_is_the_users_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.folder().parent == tmp_path / "plait"


def test_everything_is_private_whatever_the_umask(root):
    umask = os.umask(0)
    try:
        disk.write(KEY, b"code")
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (root, disk.folder(), disk.folder() / KEY)]
    assert modes == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_a_folder_that_others_can_write_is_not_used(mode):
    disk.write(KEY, b"code")
    disk.folder().chmod(mode)
    disk.write(OTHER, b"code")
    assert disk.read(KEY) is None
    assert os.listdir(disk.folder()) == [KEY]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("name", ["", KEY], ids=["folder", "entry"])
def test_what_another_user_owns_is_not_read(name):
    disk.write(KEY, b"code")
    os.chown(disk.folder() / name, 12345, -1)
    assert disk.read(KEY) is None


def test_the_variable_may_name_a_shared_folder(root):
    root.mkdir(parents=True)
    root.chmod(0o1777)
    disk.write(KEY, b"code")
    assert disk.read(KEY) == b"code"


def test_every_truncation_and_every_changed_byte_is_a_miss():
    disk.write(KEY, b"machine code")
    entry = disk.folder() / KEY
    whole = entry.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :], whole + bytes(i + 1)):
            entry.write_bytes(damaged)
            assert disk.read(KEY) is None
    disk.write(KEY, b"rebuilt")
    assert disk.read(KEY) == b"rebuilt"


def test_an_entry_under_another_name_is_a_miss():
    disk.write(KEY, b"code")
    (disk.folder() / KEY).rename(disk.folder() / OTHER)
    assert disk.read(OTHER) is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_an_entry_that_is_no_file_is_rebuilt(make):
    disk.write(OTHER, b"code")
    make(disk.folder() / KEY)
    assert disk.read(KEY) is None
    disk.write(KEY, b"code")
    assert disk.read(KEY) == b"code"


def test_a_cache_that_cannot_be_made_is_no_error(root):
    root.parent.write_text("a file")
    disk.write(KEY, b"code")
    assert disk.read(KEY) is None


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_cache_that_takes_no_new_files_is_still_read(number, monkeypatch):
    disk.write(KEY, b"code")
    real = os.open

    def refuse(path, flags, *rest, **keywords):  # Permissions would not stop root.
        if flags & os.O_CREAT:
            raise OSError(number, os.strerror(number))
        return real(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", refuse)
    disk.write(OTHER, b"code")
    assert (disk.read(KEY), disk.read(OTHER)) == (b"code", None)


COMPUTE = """
    import numpy as np
    import plait
    from plait import compiler

    x = np.arange(1_000_000.0)
    assert (plait.fuse(lambda x: np.sqrt(x * x) + 1, strict=True)(x) == x + 1).all()
    print(compiler.counts["compiles"])
"""


def test_a_full_disk_gives_right_results_and_leaves_nothing_behind():
    full = """
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    """
    assert python(full + COMPUTE, PYTHONDONTWRITEBYTECODE="1") == "1\n"
    assert os.listdir(disk.folder()) == []


def test_eight_processes_fill_one_empty_cache():
    command = [sys.executable, "-c", textwrap.dedent(COMPUTE)]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(8)]
    assert [process.wait(timeout=300) for process in processes] == [0] * 8
    assert all(disk.read(name) for name in os.listdir(disk.folder()))
    assert python(COMPUTE) == "0\n"


def test_a_damaged_cache_is_rebuilt():
    assert python(COMPUTE) == "1\n"
    entries = sorted(disk.folder().iterdir())
    for entry in entries:
        os.truncate(entry, entry.stat().st_size // 2)
    assert python(COMPUTE) == "1\n"
    assert all(disk.read(entry.name) for entry in entries)
    assert python(COMPUTE) == "0\n"
