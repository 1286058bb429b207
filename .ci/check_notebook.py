"""Runs the cells of examples/gpu.ipynb at a toy size, in the current folder, with the wheel that it is given."""

import json
import os
import sys
import zipfile
from pathlib import Path

NOTEBOOK = Path(__file__).resolve().parent.parent / "examples/gpu.ipynb"


def main(wheel: Path) -> None:
    # The simulator stands in for the driver, but not for this program of NVIDIA's.
    stand_in = Path("nvidia-smi").resolve()
    stand_in.write_text("#!/bin/sh\necho 7.5\n")
    stand_in.chmod(0o755)
    path = f"{os.environ['PATH']}{os.pathsep}{stand_in.parent}"
    os.environ |= {"GCNN_SOURCE": str(wheel.resolve()), "GCNN_TOY": "1", "PATH": path}

    names: dict[str, object] = {}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    with zipfile.ZipFile("gcnn-report.zip") as report:
        assert b"checks passed" in report.read("doctor.txt") and b"<svg" in report.read("latency.svg")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
