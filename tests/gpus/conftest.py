import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path

import pytest

import hotlap

pytest.register_assert_rewrite(f"{__package__}.machine")

from .machine import Machine  # noqa: E402

RELEASE = "bf63a60"


@pytest.fixture(scope="session")
def public():
    """A scratch folder that other users can enter, which pytest's own is not."""
    with tempfile.TemporaryDirectory(prefix="hotlap-tests-", dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="session")
def libraries(public):
    if sys.platform != "linux":
        pytest.skip("GPU sharing is for Linux")
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", "-o", public / "libcuda.so.1", source], check=True)
    shutil.copy(public / "libcuda.so.1", public / "libnvidia-ml.so.1")
    return public


@pytest.fixture(scope="session")
def public_python(public):
    """Makes, on first use, a copy of this Python and of hotlap that any user can run: holds start it anew."""

    @cache
    def copy():
        home, stdlib = public / "python", Path(sysconfig.get_path("stdlib"))
        bulk = ("site-packages", "test", "tests", "idlelib", "lib2to3", "ensurepip", "config-*", "*.opt-?.pyc")
        shutil.copytree(stdlib, home / sys.platlibdir / stdlib.name, ignore=shutil.ignore_patterns(*bulk))
        shutil.copytree(Path(hotlap.__file__).parent, home / "packages" / "hotlap")
        (home / "lib").mkdir(exist_ok=True)
        for library in Path(sys.base_prefix, "lib").glob("lib*.so.*"):
            if library.name.startswith(("libpython", "libffi")):
                shutil.copy(library, home / "lib")
        shutil.copy(sys.executable, home / "python")
        subprocess.run(["chmod", "-R", "a+rX", home], check=True)
        packages = [str(home / "packages"), *(path for path in sys.path if path.endswith("-packages"))]
        return home / "python", {"PYTHONHOME": str(home), "PYTHONPATH": ":".join(packages)}

    return copy


@pytest.fixture(scope="session")
def released(public):
    """The variables that make a process run the first release of hotlap."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "src/hotlap"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this clone: {archive.stderr.decode().strip()}")
    subprocess.run(["tar", "-x", "-C", public], input=archive.stdout, check=True)
    subprocess.run(["chmod", "-R", "a+rX", public / "src"], check=True)
    env = {"PYTHONPATH": str(public / "src")}
    found = subprocess.check_output(
        [sys.executable, "-c", "import hotlap; print(hotlap.__file__)"], env=os.environ | env
    )
    assert found.decode().startswith(str(public))
    return env


@pytest.fixture
def machine(public, libraries, public_python):
    machine = Machine(Path(tempfile.mkdtemp(dir=public)), libraries, public_python)
    yield machine
    machine.close()


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("only root can start processes under other user ids")
