import errno
import os
import threading

import pytest

from nbtrain import CheckpointError
from nbtrain.io._writing import write_file
from support import names_in, wait_until


@pytest.mark.parametrize("fails", [False, True])
def test_a_large_file_is_synced_as_it_grows_and_a_failure_of_that_keeps_the_old_file(fails, tmp_path, monkeypatch):
    path, sizes, fsync = tmp_path / "large", [], os.fsync
    path.write_bytes(b"old")

    def watched(descriptor):
        sizes.append(os.fstat(descriptor).st_size)
        if fails and len(sizes) == 1:
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    def write(file):
        file.write(bytes(2**24))
        wait_until(lambda: sizes, 20)
        file.write(b"end")

    monkeypatch.setattr(os, "fsync", watched)
    if fails:
        with pytest.raises(CheckpointError, match="Input/output error"):
            write_file(path, write)
        assert path.read_bytes() == b"old"
    else:
        write_file(path, write)
        assert sizes[:2] == [2**24, 2**24 + 3] == [2**24, path.stat().st_size]
    assert names_in(tmp_path) == ["large"]


def test_a_file_is_written_when_no_thread_can_start(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    write_file(tmp_path / "file", lambda file: file.write(b"new"))
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only there can a file leave the cache")
@pytest.mark.parametrize("is_refused", [False, True])
def test_what_is_synced_of_a_large_file_leaves_the_cache(is_refused, tmp_path, monkeypatch):
    advised, advise = [], os.posix_fadvise

    def watched(descriptor, *advice):
        advised.append(advice)
        if is_refused:
            raise OSError(errno.ESPIPE, "Illegal seek")
        advise(descriptor, *advice)

    def write(file):
        file.write(b"1" * 2**24)
        wait_until(lambda: advised, 20)
        file.write(b"end")

    monkeypatch.setattr(os, "posix_fadvise", watched)
    write_file(tmp_path / "large", write)
    assert advised == [(0, 2**24, os.POSIX_FADV_DONTNEED)]
    assert (tmp_path / "large").read_bytes() == b"1" * 2**24 + b"end"
