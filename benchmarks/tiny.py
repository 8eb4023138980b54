"""Runs every benchmark at a tiny size, in one process, to show that each still works."""

import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).parent
    for name in sorted({path.name.split("-")[0] for path in folder.glob("results/*.json")}):
        sys.argv = [str(folder / f"{name}.py"), "--tiny"]
        runpy.run_path(sys.argv[0], run_name="__main__")
