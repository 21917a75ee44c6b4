import io
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.data import archive
from dnnpipe.data.dataset import open_dataset
from dnnpipe.errors import DatasetError
from tests.data.helpers import encode_zip
from tests.helpers import encode_idx, write_file


def encode_tar(files, mode="w"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive_file:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
            else:
                info.size = len(content)
            archive_file.addfile(info, None if isinstance(content, tuple) else io.BytesIO(content))
    return data.getvalue()


ENCODERS = {
    "d.zip": encode_zip,
    "d.tar": encode_tar,
    "d.TAR.GZ": lambda files: encode_tar(files, "w:gz"),
}
FILES = {"é/1.jpg": b"1", "猫/2.jpg": b"2"}


def read_labels(path):
    return {
        split: [sample.label for sample in samples] for split, samples in open_dataset(path).items()
    }


HIGHLY_COMPRESSED_ZIP = encode_zip(FILES | {"a/1.jpg": bytes(10**7)})


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(
    "files",
    [
        FILES,
        {f"data/v1/{name}": b"" for name in FILES} | {"__MACOSX/data/._1.jpg": b"", "README": b""},
        {name.replace("/", "\\"): b"" for name in FILES},
        {
            "./d/t.csv": "path,label\n1.jpg,é\n2.jpg,猫".encode(),
            "./d/i/1.jpg": b"",
            "d/i/2.jpg": b"",
        },
        {
            "m/images-idx3-ubyte": encode_idx(np.zeros((2, 3, 3))),
            "m/labels-idx1-ubyte.gz": encode_idx(np.arange(2), packed=True),
            "m/classes.txt": "é\n猫".encode(),
        },
    ],
    ids=["plain", "wrapped", "backslashes", "table", "idx"],
)
def test_any_layout_is_read_from_any_archive(name, files, tmp_path):
    assert read_labels(write_file(tmp_path / name, ENCODERS[name](files))) == {"all": ["é", "猫"]}


def test_zip_directories_are_skipped_and_duplicate_names_rejected(tmp_path):
    assert read_labels(write_file(tmp_path / "d.zip", encode_zip({"é\\": b""} | FILES))) == {
        "all": ["é", "猫"]
    }
    duplicated = encode_zip({"a/one.jpg": b"1", "a/two.jpg": b"2"}).replace(b"two", b"one")
    with pytest.raises(DatasetError, match="a/one"):
        open_dataset(write_file(tmp_path / "d.zip", duplicated))


def test_zip_names_are_utf8_without_the_flag(tmp_path):
    data = encode_zip({"xxx/1.jpg": b"", "y/1.jpg": b""}).replace(b"xxx", "猫".encode())
    assert read_labels(write_file(tmp_path / "d.zip", data)) == {"all": ["y", "猫"]}


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("member", ["../out.jpg", "a/../../out.jpg", "..\\out.jpg", "ABSOLUTE"])
def test_a_member_outside_the_directory_is_rejected(name, member, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    member = member.replace("ABSOLUTE", str(tmp_path / "out.jpg"))
    path = write_file(tmp_path / name, ENCODERS[name](FILES | {member: b"x"}))
    with pytest.raises(DatasetError, match="outside its directory"):
        open_dataset(path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_links_and_tables_cannot_escape_the_archive(tmp_path, logs):
    secret = write_file(tmp_path / "secret" / "1.jpg", b"secret")
    files = FILES | {
        "é/3.jpg": (tarfile.LNKTYPE, "é/1.jpg"),
        "é/4.jpg": (tarfile.LNKTYPE, str(secret)),
    }
    files |= {"out": (tarfile.SYMTYPE, str(secret.parent)), "out/1.jpg": b"new"}
    samples = open_dataset(write_file(tmp_path / "d.tar", encode_tar(files)))["all"]
    assert sorted(sample.source.read_bytes() for sample in samples) == [b"1", b"1", b"2", b"new"]
    assert secret.read_bytes() == b"secret"
    assert "skipped 2 link(s)" in logs.text
    with pytest.raises(DatasetError, match="outside the archive"):
        open_dataset(
            write_file(tmp_path / "t.zip", encode_zip({"t.csv": f"path,label\n{secret},x\n"}))
        )


def test_excessive_expansion_is_rejected_from_the_headers(tmp_path, monkeypatch):
    info = tarfile.TarInfo("a/1.jpg")
    info.size = 2**40
    with pytest.raises(DatasetError, match="100 times"):
        open_dataset(write_file(tmp_path / "d.tar", info.tobuf()))
    monkeypatch.setattr(archive, "ALWAYS_ALLOWED_BYTES", 10**6)
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *_: pytest.fail("it was read"))
    with pytest.raises(DatasetError, match="100 times"):
        open_dataset(write_file(tmp_path / "d.zip", HIGHLY_COMPRESSED_ZIP))


@pytest.mark.parametrize("name", ENCODERS)
@given(st.integers(0, 2100))
def test_a_truncated_archive_is_rejected(name, tmp_path_factory, length):
    data = ENCODERS[name]({"a/1.jpg": b"1", "b/2.jpg": b"2"})
    path = write_file(tmp_path_factory.getbasetemp() / name, data[: length % len(data)])
    with pytest.raises(DatasetError, match="damaged or truncated"):
        open_dataset(path)
