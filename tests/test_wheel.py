"""What the wheel holds. scripts/test-release installs and runs it."""

import subprocess
import sys
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

import pentode

ROOT = Path(__file__).parents[1]
INFO = f"pentode-{pentode.__version__}.dist-info/"


def test_it_holds_the_whole_package_and_says_what_it_is(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    wheel = zipfile.ZipFile(tmp_path / f"pentode-{pentode.__version__}-py3-none-any.whl")

    source = ROOT / "src"
    files = {x.relative_to(source).as_posix() for x in source.rglob("*") if x.is_file() and x.suffix != ".pyc"}
    assert {name for name in wheel.namelist() if not name.startswith(INFO)} == files
    assert {"pentode/py.typed", "pentode/backends/cuda/common.cuh"} <= files

    described = PathDistribution(zipfile.Path(wheel, INFO))
    assert (described.version, described.metadata["License-Expression"]) == (pentode.__version__, "Apache-2.0")
    assert wheel.read(f"{INFO}licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    assert [(x.group, x.name, x.value) for x in described.entry_points] == [
        ("console_scripts", "pentode", "pentode.cli:main")
    ]
