import subprocess
import sys
import zipfile

from tests.helpers import ROOT


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    # With no flag, the wheel is built from the source distribution, which checks that too.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        sizes = {f.filename: f.file_size for f in wheel.infolist() if "dist-info" not in f.filename}
    package = ROOT / "src" / "dnnpipe"
    sources = {
        path.relative_to(package.parent).as_posix()
        for entry in package.iterdir()
        for path in [entry, *(entry.rglob("*") if entry.is_dir() else [])]
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert "dnnpipe/infer/session.py" in sources
    assert set(sizes) == sources
    assert 0 < sum(size for name, size in sizes.items() if "fashion_mnist" in name) <= 2_000_000
