import subprocess
import sys

import pytest

from dnnpipe.errors import OutputError
from dnnpipe.utils.files import create_staging_directory, write_files
from dnnpipe.utils.locking import lock_output_directory, lock_output_file, remove_abandoned_files

STAGE_AND_WAIT = """
import sys, pathlib
from dnnpipe.utils.files import create_staging_directory
with create_staging_directory(pathlib.Path(sys.argv[1])) as staging_directory:
    (staging_directory / "copy.jpg").write_bytes(b"private")
    print(flush=True)
    sys.stdin.read()
"""


def test_staged_files_are_removed_only_after_their_process_dies(tmp_path):
    user_file = tmp_path / ".dnnpipe-notes.txt"
    user_file.write_text("mine")
    command = [sys.executable, "-c", STAGE_AND_WAIT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        remove_abandoned_files(tmp_path)
        assert list(tmp_path.glob("*/copy.jpg"))
        process.kill()
    write_files({tmp_path / "new": b""})
    assert set(tmp_path.iterdir()) == {user_file, tmp_path / "new"}


def test_one_process_can_stage_twice_in_one_directory(tmp_path):
    with create_staging_directory(tmp_path) as first, create_staging_directory(tmp_path) as second:
        assert first.is_dir() and second.is_dir() and first != second
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("lock_output", [lock_output_file, lock_output_directory])
def test_an_output_has_one_writer_and_its_lock_leaves_nothing(lock_output, tmp_path):
    output = tmp_path / "new" / "deep" / "output"
    with lock_output(output), lock_output(output.with_name("other")):
        for _ in range(2):  # A rejected writer must not release the lock.
            with pytest.raises(OutputError, match="another command"), lock_output(output):
                pass
    assert not list(tmp_path.iterdir())
