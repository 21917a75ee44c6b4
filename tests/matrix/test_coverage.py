"""The table in docs/coverage.md, regenerated under each OpenCV and OpenVINO."""

import pytest

from benchmarks import coverage
from tests.families import CNNS

pytestmark = pytest.mark.matrix


def test_documented_table_is_current_and_every_cnn_runs_on_every_backend(tmp_path):
    table = coverage.create_table(tmp_path)
    _, _, documented_table = coverage.PAGE_PATH.read_text("utf-8").partition(coverage.TABLE_MARKER)
    assert documented_table == table

    _header, _separator, *rows = table.splitlines()
    backend_count = len(coverage.OPENCV_VERSIONS) + 1  # The last is OpenVINO.
    for row in rows[: len(CNNS)]:
        assert row.count("| yes") == backend_count, row
