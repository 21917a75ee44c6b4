import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import ROOT
from tests.matrix.environment import Environment

# They replace blue, green and red. None has a semicolon, which in a table separates labels.
MARKUP_LABELS = [
    "</script><script>window.injected=1</script>",
    '"><img src=x onerror=window.injected=1>',
    "猫 &amp",
]
PHONE_VIEWPORT = {"width": 390, "height": 800}


@pytest.fixture
def create_environment(tmp_path):
    prefix = tmp_path / "env"
    yield lambda *conda_packages, **options: Environment(prefix, conda_packages, **options)
    shutil.rmtree(prefix, ignore_errors=True)  # With torch, it takes gigabytes.


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture
def open_page():
    """Opens a file offline. Any script error, console message or network request fails the test."""
    chromium_path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium_path, "these tests need Chromium on PATH"
    unexpected_events = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:", "blob:")):
            unexpected_events.append(request.url)

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)

        def open_file(path):
            page = browser.new_page(offline=True)
            page.on("pageerror", unexpected_events.append)
            page.on("console", unexpected_events.append)
            page.on("request", record_network_request)
            page.goto(path.as_uri())
            return page

        yield open_file
        browser.close()
    assert unexpected_events == []
