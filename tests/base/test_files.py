import os
import resource
import signal
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import workbench as wb
from workbench._base.files import decode_text, write_file


@contextmanager
def full_disk():
    """Files cannot grow past 50 bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("mark", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_names_the_encoding(mark):
    assert decode_text("\ufeff猫 é\r\n".encode(mark)) == "猫 é\r\n"


def test_saving_a_request_on_a_full_disk_keeps_the_earlier_file(server, tmp_path):
    model = server.add("echo", lambda x: x, example=[[1.0]])
    model.infer([[1.0]])
    (file := tmp_path / "request.json").write_text("earlier")
    with full_disk(), pytest.raises(wb.WorkbenchError, match="cannot write"):
        model.logs().requests[0].save(file)
    assert file.read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["models", "request.json"]


def test_a_link_stays_and_its_file_keeps_its_permissions_and_owner(tmp_path):
    (file := tmp_path / "file").write_text("old")
    file.chmod(0o640)
    owner = os.geteuid() or 65534
    os.chown(file, owner, -1)
    (link := tmp_path / "link").symlink_to(file)
    write_file(link, b"new")
    assert link.is_symlink()
    status = file.stat()
    assert (file.read_text(), stat.S_IMODE(status.st_mode), status.st_uid) == ("new", 0o640, owner)


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_file, args=(pipe, b"rows"))
    writer.start()
    assert pipe.read_bytes() == b"rows"
    writer.join()
    assert pipe.is_fifo()


def test_standard_output_sent_to_a_file_keeps_what_else_is_printed(tmp_path):
    program = (
        "from workbench._base.files import write_file; print('before', flush=True); "
        "write_file('/dev/stdout', b'rows\\n'); print('after')"
    )
    with (log := tmp_path / "log").open("w") as output:
        subprocess.run([sys.executable, "-c", program], stdout=output, check=True)
    assert log.read_text() == "before\nrows\nafter\n"


def test_a_path_that_ends_in_a_slash_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="name a file in it"):
        write_file(f"{tmp_path}/new/", b"content")
    assert not list(tmp_path.iterdir())
