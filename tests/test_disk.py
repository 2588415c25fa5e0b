import errno
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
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


def entries():
    return sorted(set(os.listdir(disk.folder())) - {disk.LEDGER})


@pytest.mark.parametrize("data", [b"", b"code", bytes(range(256)) * 4096], ids=len)
def test_what_is_written_is_read(data):
    assert disk.read(KEY) is None
    disk.write(KEY, data)
    assert disk.read(KEY) == data
    assert disk.read(OTHER) is None
    assert entries() == [KEY]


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
    assert entries() == [KEY]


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
    assert entries() == []


def test_eight_processes_fill_one_empty_cache():
    command = [sys.executable, "-c", textwrap.dedent(COMPUTE)]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(8)]
    assert [process.wait(timeout=300) for process in processes] == [0] * 8
    assert all(disk.read(name) for name in entries())
    assert python(COMPUTE) == "0\n"


def test_a_damaged_cache_is_rebuilt():
    assert python(COMPUTE) == "1\n"
    files = [disk.folder() / name for name in entries()]
    for entry in files:
        os.truncate(entry, entry.stat().st_size // 2)
    assert python(COMPUTE) == "1\n"
    assert all(disk.read(entry.name) for entry in files)
    assert python(COMPUTE) == "0\n"


def fill(numbers, size=4000):
    for number in numbers:
        disk.write(disk.key(str(number)), bytes(size))


def kept(numbers):
    return [number for number in numbers if (disk.folder() / disk.key(str(number))).exists()]


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "40K")
    fill(range(10))
    assert disk.usage() == (10, 40 << 10)
    assert disk.read(disk.key("0")) and disk.read(disk.key("2"))
    fill([10])
    assert kept(range(11)) == [0, 2, 5, 6, 7, 8, 9, 10]
    assert disk.trim(12 << 10) == (5, 20 << 10)
    assert kept(range(11)) == [0, 2, 10]


def test_most_writes_look_at_no_other_entry_and_the_limit_always_holds(monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "400K")
    looks, listing = [], disk._listing
    monkeypatch.setattr(disk, "_listing", lambda inside: looks.append(1) or listing(inside))
    for number in range(300):
        fill([number])
        assert kept([number]) and len(entries()) <= 100
    assert len(looks) <= 12


def test_the_limit_holds_for_entries_that_the_ledger_never_saw(monkeypatch):
    fill(range(20))
    (disk.folder() / disk.LEDGER).unlink()
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "40K")
    fill([20])
    assert kept(range(21)) == list(range(11, 21))


def test_an_entry_beyond_the_limit_is_not_kept_and_pushes_none_out(monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "40K")
    fill([0])
    fill([1], size=41 << 10)
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "0")
    fill([2], size=0)
    assert kept(range(3)) == [0]


def test_writers_that_trim_at_once(monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", "200K")

    def use(number):  # The cache takes no lock, so threads meet in it as processes do.
        fill([number])
        assert disk.read(disk.key(str(number - 20))) in (None, bytes(4000))

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(use, range(600)))
    assert 20 <= len(entries()) == disk.usage().entries <= 60


def test_only_our_own_files_are_ever_deleted(root, tmp_path):
    fill(range(3))
    folder, text = disk.folder(), b"a user's file that is named by its hash"
    theirs = [root / "notes.txt", root / KEY, folder / "notes.txt", folder / "x.tmp", tmp_path / "target"]
    theirs += [folder / hashlib.sha256(text).hexdigest(), folder / ("a" * 64) / OTHER]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text)
    (folder / OTHER).symlink_to(tmp_path / "target")
    fresh, abandoned = (folder / f"{KEY}.{digit * 16}.tmp" for digit in "01")
    fresh.touch()
    abandoned.touch()
    for path in [*theirs, abandoned]:
        os.utime(path, (0, 0))
    assert disk.usage() == disk.trim(0) == (3, 12 << 10)
    assert kept(range(3)) == [] and fresh.exists() and not abandoned.exists()
    assert {path.read_bytes() for path in [*theirs, folder / OTHER]} == {text}


@pytest.mark.parametrize(
    ("text", "size"), [("", 512 << 20), ("123", 123), ("2k", 2048), ("1.5G", 3 << 29), (" 10 MiB", 10 << 20)]
)
def test_the_limit_is_read(text, size, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", text)
    assert disk.limit() == size


@pytest.mark.parametrize("text", ["-1", "big", "1X", "G", "inf", "1e999"])
def test_a_bad_limit_is_refused(text, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE_SIZE", text)
    with pytest.raises(ValueError, match="PLAIT_CACHE_SIZE must be"):
        disk.write(KEY, b"code")
