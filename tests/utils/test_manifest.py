import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.utils.manifest import Manifest, UserFileError

MANIFEST_FILE = ".manifest.json"
NAMES = st.sampled_from(["a", "b", "sub/é"])
OPERATIONS = st.tuples(st.sampled_from(["write", "remove", "user_write", "user_remove"]), NAMES)


@given(st.lists(OPERATIONS, max_size=12))
def test_only_files_that_dnnpipe_wrote_are_replaced_or_removed(operations):
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        expected_contents = {}
        user_names = set()
        (root / "sub").mkdir()
        for step, (operation, name) in enumerate(operations):
            content = str(step).encode()
            if operation == "user_write":
                (root / name).write_bytes(content)
                expected_contents[name] = content
                user_names.add(name)
            elif operation == "user_remove":
                (root / name).unlink(missing_ok=True)
                expected_contents.pop(name, None)
                user_names.discard(name)
            elif operation == "remove":
                Manifest(root, MANIFEST_FILE).remove_files([name])
                if name not in user_names:
                    expected_contents.pop(name, None)
            elif name in user_names:
                with pytest.raises(UserFileError):
                    Manifest(root, MANIFEST_FILE).write_files({name: content})
            else:
                Manifest(root, MANIFEST_FILE).write_files({name: content})
                expected_contents[name] = content
        files = [path for path in root.rglob("*") if path.is_file() and path.name != MANIFEST_FILE]
        contents = {path.relative_to(root).as_posix(): path.read_bytes() for path in files}
        assert contents == expected_contents


@pytest.mark.parametrize("create", [Path.mkdir, lambda path: path.symlink_to("missing")])
def test_a_directory_or_a_broken_symlink_is_not_replaced(create, tmp_path):
    Manifest(tmp_path, MANIFEST_FILE).write_files({"a": b"1"})
    (tmp_path / "a").unlink()
    create(tmp_path / "a")
    with pytest.raises(UserFileError):
        Manifest(tmp_path, MANIFEST_FILE).write_files({"a": b"2"})


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"a": 1}'])
def test_a_damaged_manifest_proves_nothing(damage, tmp_path):
    Manifest(tmp_path, MANIFEST_FILE).write_files({"a": b"1"})
    (tmp_path / MANIFEST_FILE).write_bytes(damage)
    assert not Manifest(tmp_path, MANIFEST_FILE).is_owned("a")
