import contextlib
import errno
import os
import stat

import pytest

from stretto.runtime.files import publish, write_text


def test_contents_reach_the_disk_before_the_name_and_the_name_before_the_return(tmp_path, monkeypatch):
    draft, out, events = tmp_path / "draft", tmp_path / "out", []
    (draft / "inner").mkdir(parents=True)
    (draft / "inner/file").write_text("whole")
    contents = {path.stat().st_ino for path in (draft, *draft.rglob("*"))}
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))

    @contextlib.contextmanager
    def make_room():
        events.append(out.exists())
        yield
        events.append(out.exists())

    publish(draft, out, make_room())
    assert set(events[:3]) == contents and events[3:] == [False, True, tmp_path.stat().st_ino]
    assert (out / "inner/file").read_text() == "whole" and not draft.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EINVAL])
def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    path = tmp_path / "run.json"
    write_text(path, "old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError):
        write_text(path, "new")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_file_system_that_cannot_sync_folders_is_still_written(tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    for text in ("old", "new"):
        write_text(tmp_path / "run.json", text)
    assert (tmp_path / "run.json").read_text() == "new"
