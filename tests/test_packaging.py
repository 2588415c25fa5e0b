import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from handmade import python

import plait

ROOT = Path(__file__).parent.parent


def test_the_wheel_is_pure_complete_and_runs_without_a_compiler(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True, capture_output=True)

    (wheel,) = (project / "dist").iterdir()
    assert wheel.name == f"plait-{plait.__version__}-py3-none-any.whl"
    sources = {str(path.relative_to(project / "src")) for path in (project / "src" / "plait").rglob("*.*")}
    about = f"plait-{plait.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        assert {"plait/py.typed", f"{about}/licenses/LICENSE", *sources} <= set(archive.namelist())
        assert b"plait = plait.cli.main:main" in archive.read(f"{about}/entry_points.txt")
        archive.extractall(tmp_path / "installed")

    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path / "installed")!r})
        import numpy as np
        import plait
        assert plait.fuse(lambda x: (x * 2).sum(), strict=True)(np.ones(1_000_000)) == 2_000_000
        print(plait.__file__)
    """
    assert python(script, PATH=os.devnull).startswith(str(tmp_path / "installed"))


def test_importing_plait_loads_no_heavy_library_and_compiles_nothing(tmp_path):
    script = """
        import sys
        import plait
        print(*{"torch", "scipy", "rich", "jax"} & set(sys.modules))
    """
    assert python(script, PLAIT_CACHE_DIR=str(tmp_path)) == "\n"
    assert not any(tmp_path.iterdir())
