"""Fresh Python environments, in which the tests install dnnpipe and other library versions."""

import subprocess
import sys

from tests.helpers import ROOT, run_cli

UV_PATH = ROOT / ".venv-uv" / "bin" / "uv"


class Environment:
    """A venv outside the checkout, or a conda-forge environment if `conda_packages` are given."""

    def __init__(self, prefix, conda_packages=(), python_version=None):
        self.prefix = prefix
        self.bin_directory = prefix / "bin"
        self.python = self.bin_directory / "python"
        if conda_packages:
            command = ["micromamba", "create", "-yq", "-c", "conda-forge", "pip", *conda_packages]
            command += ["-p", prefix]
        else:
            python = python_version or sys.executable
            command = [UV_PATH, "venv", "--quiet", "--seed", "--python", python, prefix]
        subprocess.run(command, check=True)

    def run_pip(self, *arguments):
        subprocess.run([self.python, "-m", "pip", "--quiet", *arguments], check=True)

    def run_script(self, script, *arguments):
        """Run Python source code, and return its standard output."""
        return subprocess.check_output([self.python, "-c", script, *arguments], text=True).strip()

    def run_cli(self, *arguments, **options):
        return run_cli(*arguments, python=self.python, **options)
