import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnnpipe.utils.urls import redact_url

LAYOUTS = [
    "rtsp://admin:{}@camera:554/live",
    "rtsp://{}@camera/live",
    "rtsp://camera/user=admin&password={}&channel=1",
    "rtsp://camera/live?token={}",
    "rtsp://camera?token={}",
    "rtsps://camera:7441/{}",
    "rtsp://camera;password={}",
    "http://camera#{}",
]


@given(st.sampled_from(LAYOUTS), st.lists(st.sampled_from([*"@/?#:=&. 1", "SECRET"]), max_size=7))
def test_no_part_of_a_secret_is_shown(layout, parts):
    assert "SECRET" not in redact_url(layout.format("".join(parts)))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:p@ss@10.0.0.7:554/live?key=1", "rtsp://10.0.0.7:554"),
        ("http://[::1]:8080/a.mjpg", "http://[::1]:8080"),
        ("rtsp://me:12/34@camera/live", "rtsp://..."),
        ("rtsp://me:password", "rtsp://..."),
    ],
)
def test_the_host_is_shown_where_it_is_unambiguous(url, expected):
    assert redact_url(url) == expected
