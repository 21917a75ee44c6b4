"""Building OpenCV with CUDA, which no published wheel has, and installing it."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from dnnpipe.errors import BackendError, InvalidArgumentError
from dnnpipe.utils.files import write_files
from dnnpipe.utils.logging import logger

_OPENCV_VERSION = "5.1.0.95"
# CUDA support needs the cudev module of opencv_contrib.
_SOURCE_PACKAGE = "opencv_contrib_python_headless"
_WHEEL_TAG = "cp310-abi3-linux_x86_64"
_RUNTIME_REQUIREMENTS = ("nvidia-cublas>=13.1,<14", "nvidia-cudnn-cu13>=9.24,<10")
_BUILD_REQUIREMENTS = (
    "cuda-toolkit[nvcc,cccl,cublas,npp]==13.0.3",
    "nvidia-cudnn-cu13==9.24.*",
    "cmake>=3.27,<4",
    "ninja",
    "numpy>=2",  # A module built against NumPy 2 also runs with NumPy 1.
    "wheel",
)
_CONFLICTING_PACKAGES = ("opencv-python", "opencv-contrib-python", "opencv-contrib-python-headless")
# The oldest that CUDA 13 supports.
_MIN_COMPUTE_CAPABILITY = 7.5

_OPENCV_MODULES = (
    "core,imgproc,imgcodecs,videoio,highgui,dnn,cudev,python3,python_bindings_generator"
)
_FFMPEG_LIBRARIES = ("libavcodec", "libavformat", "libswscale")
_ENABLED_OPTIONS = """
    WITH_CUDA WITH_CUDNN WITH_CUBLAS OPENCV_DNN_CUDA PYTHON3_LIMITED_API BUILD_opencv_python3
    OPENCV_SKIP_PYTHON_LOADER BUILD_JPEG BUILD_PNG BUILD_ZLIB CMAKE_BUILD_WITH_INSTALL_RPATH
    WITH_FFMPEG WITH_V4L
"""
# What dnnpipe does not use, and everything that CMake would download.
_DISABLED_OPTIONS = """
    BUILD_SHARED_LIBS BUILD_TESTS BUILD_PERF_TESTS BUILD_opencv_apps BUILD_JAVA WITH_IPP
    WITH_ADE WITH_UNIFONT WITH_KLEIDICV WITH_ITT WITH_CUFFT WITH_NVCUVID WITH_NVCUVENC WITH_OPENCL
    WITH_LAPACK WITH_EIGEN WITH_TIFF WITH_WEBP WITH_AVIF WITH_OPENEXR WITH_OPENJPEG WITH_JASPER
    WITH_JPEGXL WITH_GSTREAMER WITH_GTK WITH_VTK WITH_OBSENSOR WITH_VA WITH_VA_INTEL WITH_1394
    OPENCV_FFMPEG_ENABLE_LIBAVDEVICE
"""
# Where pip puts cuBLAS and cuDNN, relative to the installed module.
_RPATH = ("$ORIGIN/nvidia/cu13/lib", "$ORIGIN/nvidia/cudnn/lib")
_PYTHON_HEADERS = Path(sysconfig.get_path("include"))

_LOG_FILE = "build.log"
# For the estimate of the compile time.
_PARALLEL_CPU_MINUTES = 45
_SERIAL_MINUTES = 2


def build_wheel(directory: Path, arch: str | None) -> Path:
    """Build an OpenCV wheel with CUDA, and return its path. No GPU is needed.

    Args:
        directory: The working directory of the build. A later call resumes from its content.
        arch: Comma-separated compute capabilities. None takes those of this machine's GPUs.
    """
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BackendError(
            "this command builds for Linux on x86-64 only. Elsewhere, build OpenCV yourself with "
            "WITH_CUDA, WITH_CUDNN and OPENCV_DNN_CUDA; dnnpipe works with any such build"
        )
    arch = _resolve_compute_capabilities(arch)
    _validate_system_tools()
    build = _WheelBuild(directory.resolve())
    build.directory.mkdir(parents=True, exist_ok=True)
    logger.warning(
        f"downloading OpenCV {_OPENCV_VERSION}'s source and NVIDIA's compiler and libraries "
        f"(3 GB unpacked) with pip, into {build.directory}"
    )
    build.install_toolchain()
    build.download_source()
    build.configure_cmake(arch)
    return build.pack_wheel(build.compile_module(arch))


def install_wheel(wheel: Path) -> None:
    """Replace this environment's OpenCV. Two builds would share the module name cv2."""

    def run_pip(step: str, *arguments: object) -> None:
        _run_step(step, [sys.executable, "-m", "pip", *arguments], wheel.parent / _LOG_FILE)

    # The libraries come first: if their download fails, the environment keeps a working OpenCV.
    run_pip("installing cuBLAS and cuDNN", "install", *_RUNTIME_REQUIREMENTS)
    run_pip("removing other OpenCV builds", "uninstall", "--yes", *_CONFLICTING_PACKAGES)
    run_pip("installing the wheel", "install", "--force-reinstall", "--no-deps", wheel)


def _resolve_compute_capabilities(arch: str | None) -> str:
    if arch is None:
        arch = _detect_compute_capabilities()
    is_well_formed = re.fullmatch(r"\d+\.\d(,\d+\.\d)*", arch)
    if not is_well_formed or min(map(float, arch.split(","))) < _MIN_COMPUTE_CAPABILITY:
        raise InvalidArgumentError(
            "arch",
            f"expected compute capabilities of {_MIN_COMPUTE_CAPABILITY} or more, which CUDA 13 "
            f'needs, such as `arch="8.6,9.0"`; got {arch}',
        )
    return arch


def _detect_compute_capabilities() -> str:
    if shutil.which("nvidia-smi"):
        command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode == 0:
            return ",".join(sorted(set(process.stdout.split())))
    raise InvalidArgumentError(
        "arch", 'found no NVIDIA GPU; name the compute capability to build for, as in `arch="8.6"`'
    )


def _validate_system_tools() -> None:
    # Without nasm the build succeeds, but its JPEG decoder has no SIMD.
    has_compilers = shutil.which("g++") and shutil.which("nasm")
    has_ffmpeg = (
        shutil.which("pkg-config")
        and subprocess.run(["pkg-config", "--exists", *_FFMPEG_LIBRARIES]).returncode == 0
    )
    if not (has_compilers and has_ffmpeg and (_PYTHON_HEADERS / "Python.h").exists()):
        ffmpeg_packages = " ".join(f"{library}-dev" for library in _FFMPEG_LIBRARIES)
        raise BackendError(
            "the build needs g++, nasm, pkg-config, and the headers of Python and FFmpeg: "
            f"apt install g++ nasm pkg-config python3-dev {ffmpeg_packages}"
        )


class _WheelBuild:
    """The paths and the steps of a build in `directory`. The steps are defined in order."""

    def __init__(self, directory: Path):
        self.directory = directory
        self._log_path = directory / _LOG_FILE
        self._source_directory = directory / f"{_SOURCE_PACKAGE}-{_OPENCV_VERSION}"
        self._cmake_directory = directory / "build"
        self._toolchain = directory / "tools"
        self._python = self._toolchain / "bin/python"
        self._cmake = self._toolchain / "bin/cmake"

    def install_toolchain(self) -> None:
        """Create a virtual environment with nvcc, CMake and NVIDIA's libraries."""
        self._run_step(
            "creating the build environment", sys.executable, "-m", "venv", self._toolchain
        )
        self._run_pip("downloading the compiler", "install", *_BUILD_REQUIREMENTS)
        # NVIDIA's wheels lack the names that the linker and nvcc look for.
        nvidia_directory = self._find_nvidia_directory()
        link_targets = {nvidia_directory / "cu13/lib64": "lib"}
        for library in nvidia_directory.glob("*/lib/*.so.*"):
            unversioned_name = library.name.partition(".so.")[0] + ".so"
            link_targets[library.with_name(unversioned_name)] = library.name
        for link, target in link_targets.items():
            if not link.exists():
                link.symlink_to(target)

    def download_source(self) -> None:
        if self._source_directory.exists():
            return
        options = ["--no-deps", "--dest", self.directory, "--no-binary", _SOURCE_PACKAGE]
        requirement = f"{_SOURCE_PACKAGE}=={_OPENCV_VERSION}"
        self._run_pip("downloading the source", "download", *options, requirement)
        # An interrupted unpacking must not look like a complete source directory.
        staging_directory = self.directory / "unpacking"
        shutil.unpack_archive(f"{self._source_directory}.tar.gz", staging_directory)
        (staging_directory / self._source_directory.name).rename(self._source_directory)

    def configure_cmake(self, arch: str) -> None:
        nvidia_directory = self._find_nvidia_directory()
        options: dict[str, object] = {
            **dict.fromkeys(_ENABLED_OPTIONS.split(), "ON"),
            **dict.fromkeys(_DISABLED_OPTIONS.split(), "OFF"),
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": self._toolchain / "bin/ninja",
            "BUILD_LIST": _OPENCV_MODULES,
            "OPENCV_EXTRA_MODULES_PATH": self._source_directory / "opencv_contrib/modules/cudev",
            "PYTHON3_EXECUTABLE": self._python,
            "PYTHON3_INCLUDE_PATH": _PYTHON_HEADERS,
            "PYTHON3_INCLUDE_DIR": _PYTHON_HEADERS,
            "CUDA_ARCH_BIN": arch,
            "CUDA_TOOLKIT_ROOT_DIR": nvidia_directory / "cu13",
            "CUDNN_LIBRARY": nvidia_directory / "cudnn/lib/libcudnn.so",
            "CUDNN_INCLUDE_DIR": nvidia_directory / "cudnn/include",
            "CMAKE_INSTALL_RPATH": ";".join(_RPATH),
        }
        paths = ["-S", self._source_directory / "opencv", "-B", self._cmake_directory]
        definitions = [f"-D{name}={value}" for name, value in options.items()]
        self._run_step("configuring", self._cmake, "-GNinja", *paths, *definitions)
        if "#define HAVE_CUDNN\n" not in (self._cmake_directory / "cvconfig.h").read_text():
            raise BackendError(f"CMake did not find CUDA and cuDNN; see {self._log_path}")
        if "-DHAVE_FFMPEG" not in (self._cmake_directory / "build.ninja").read_text():
            raise BackendError(f"CMake did not find a usable FFmpeg; see {self._log_path}")

    def compile_module(self, arch: str) -> Path:
        """Return the path of the cv2 extension module."""
        job_count = len(os.sched_getaffinity(0))
        minutes = _PARALLEL_CPU_MINUTES // job_count + _SERIAL_MINUTES
        step = f"compiling for compute capability {arch}, about {minutes} minutes"
        options = ["--target", "opencv_python3", "--parallel", job_count]
        self._run_step(step, self._cmake, "--build", self._cmake_directory, *options)
        return self._cmake_directory / "lib/python3/cv2.abi3.so"

    def pack_wheel(self, module: Path) -> Path:
        """The wheel has the name that dnnpipe depends on, so pip never restores the CPU build."""
        version = f"{_OPENCV_VERSION}+cuda"
        stem = f"opencv_python_headless-{version}"
        wheel_root = self.directory / "wheel"
        dist_info = wheel_root / f"{stem}.dist-info"
        metadata_lines = [
            "Metadata-Version: 2.1",
            "Name: opencv-python-headless",
            f"Version: {version}",
            *(f"Requires-Dist: {requirement}" for requirement in ("numpy", *_RUNTIME_REQUIREMENTS)),
        ]
        wheel_lines = ["Wheel-Version: 1.0", "Root-Is-Purelib: false", f"Tag: {_WHEEL_TAG}"]
        files = {
            wheel_root / module.name: module.read_bytes(),
            dist_info / "METADATA": "".join(f"{line}\n" for line in metadata_lines).encode(),
            dist_info / "WHEEL": "".join(f"{line}\n" for line in wheel_lines).encode(),
        }
        for license_file in self._source_directory.glob("LICENSE*"):
            files[dist_info / license_file.name] = license_file.read_bytes()
        write_files(files)
        self._set_rpath(wheel_root / module.name)
        command = [self._python, "-m", "wheel", "pack", wheel_root, "-d", self.directory]
        self._run_step("packing the wheel", *command)
        return self.directory / f"{stem}-{_WHEEL_TAG}.whl"

    def _set_rpath(self, module: Path) -> None:
        """OpenCV adds the build's own directories to the RPATH, and the user may delete them."""
        script = self.directory / "library-path.cmake"
        write_files({script: b'file(RPATH_SET FILE "${MODULE}" NEW_RPATH "${TO}")'})
        definitions = [f"-DMODULE={module}", f"-DTO={':'.join(_RPATH)}"]
        self._run_step("setting the library path", self._cmake, *definitions, "-P", script)

    def _find_nvidia_directory(self) -> Path:
        return next(self._toolchain.glob("lib/python*/site-packages/nvidia"))

    def _run_pip(self, step: str, *arguments: object) -> None:
        self._run_step(step, self._python, "-m", "pip", *arguments)

    def _run_step(self, step: str, *command: object) -> None:
        _run_step(step, command, self._log_path)


def _run_step(step: str, command: Sequence[object], log_path: Path) -> None:
    logger.info(step)
    with log_path.open("ab") as log_file:
        process = subprocess.run(list(map(str, command)), stdout=log_file, stderr=subprocess.STDOUT)
    if process.returncode:
        raise BackendError(f"the step '{step}' failed; the cause is at the end of {log_path}")
