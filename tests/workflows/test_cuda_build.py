import pytest

from dnnpipe.errors import InvalidArgumentError
from dnnpipe.workflows.cuda_build import build_wheel


@pytest.mark.parametrize("arch", ["6.1", "9.0,7.0", "nine", "9.0;8.6"])
def test_invalid_compute_capability_is_reported_before_any_download(tmp_path, arch):
    with pytest.raises(InvalidArgumentError) as raised:
        build_wheel(tmp_path / "build", arch)
    assert raised.value.parameter == "arch"
    assert not list(tmp_path.iterdir())
