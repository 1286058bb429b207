"""Makes the bundle: stripped binaries, fixtures and whatever optional data there is."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
MAX_BYTES = 64_000_000
OPTIONAL = ["fairseq/adaptive", "fairseq/full-legacy", "data/ptb"]
FATBIN_MAGIC = (0xBA55ED50).to_bytes(4, "little")


def choose_nvcc() -> tuple[str, str]:
    """Its path and release: the one that NVCC names, or else CUDA 12's, whose code runs on more drivers than 13's."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), *sorted(Path("/usr/local").glob("cuda*"))[::-1]]
    installed = ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
    usable = []
    for path in [os.environ["NVCC"]] if os.environ.get("NVCC") else installed:
        banner = (
            subprocess.run([path, "--version"], capture_output=True, text=True).stdout if shutil.which(path) else ""
        )
        if release := re.search(r"release (1[23]\.\d+)", banner):
            usable.append((path, release[1]))
    if not usable:
        sys.exit("error: found no nvcc of CUDA 12 or 13: set NVCC to one")
    return min(usable, key=lambda nvcc: not nvcc[1].startswith("12."))


def executables(messages: str) -> tuple[Path, Path]:
    """gcnn and the GPU tests, from cargo's JSON messages."""
    built = {
        (message["target"]["kind"][0], message["target"]["name"]): Path(message["executable"])
        for message in map(json.loads, messages.splitlines())
        if message.get("executable")
    }
    return built["bin", "gcnn"], built["test", "gpu"]


def build(nvcc: str) -> tuple[Path, Path]:
    command = ["cargo", "build", "--release", "--locked", "--bin", "gcnn", "--test", "gpu"]
    command.append("--message-format=json-render-diagnostics")
    # Every card's code would not fit in the bundle.
    environment = {"GCNN_CUDA_ARCH": "90"} | os.environ | {"NVCC": nvcc, "GCNN_REQUIRE_CUDA": "1"}
    cargo = subprocess.run(command, cwd=REPOSITORY, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return executables(cargo.stdout)


def copy_files(source: Path, target: Path) -> None:
    """Without their permissions, so that a read-only source leaves a bundle that can be replaced."""
    for file in filter(Path.is_file, source.rglob("*")):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def fill(bundle: Path, binaries: tuple[Path, Path], shared: Path) -> int:
    """Returns the bundle's size in bytes."""
    bundle.mkdir()
    code = b""
    for source, target in zip(binaries, [bundle / "gcnn", bundle / "gpu-tests"], strict=True):
        if FATBIN_MAGIC not in source.read_bytes():
            sys.exit(f"error: {source} holds no CUDA kernels: build it with NVCC set")
        subprocess.run(["strip", "-o", target, source], check=True)
        code += target.read_bytes()
    copy_files(REPOSITORY / "tests/fixtures", bundle / "fixtures")
    for name in OPTIONAL:
        if not (shared / name).is_dir():
            warn(f"{shared / name} is absent, so what needs it will be left out")
        copy_files(shared / name, bundle / "shared" / name)
    glibc = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", code)), default=0)
    warn(
        f"the GPU machine needs glibc 2.{glibc} or later; if `ldd --version` shows less there, pack on an older system"
    )
    return sum(file.stat().st_size for file in bundle.rglob("*") if file.is_file())


def pack(bundle: Path, binaries: tuple[Path, Path] | None, shared: Path) -> int:
    """Builds unless `binaries` are given, and returns the size. An earlier bundle stays until the new one is whole."""
    if bundle.exists() and any(bundle.iterdir()) and not (bundle / "gpu-tests").is_file():
        sys.exit(f"error: {bundle} holds something other than a bundle, which would be lost")
    release = None
    if binaries is None:
        nvcc, release = choose_nvcc()
        if release.startswith("13."):
            warn(f"nvcc {release} needs driver 580 or later on the GPU machine; prefer to set NVCC to CUDA 12's")
        binaries = build(nvcc)
    else:
        warn("if nvcc 13 built these binaries, the GPU machine needs driver 580 or later; prefer CUDA 12's")
    bundle.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=bundle.parent) as staging:
        fresh = Path(staging) / "new"
        size = fill(fresh, binaries, shared)
        # Binaries that are given may be a rehearsal's, which hold every card's code and stay on this machine.
        if release and size > MAX_BYTES:
            sys.exit(f"error: the bundle would take {size / 1e6:.1f} MB, and the limit is {MAX_BYTES / 1e6:g}")
        if bundle.exists():
            bundle.rename(Path(staging) / "old")
        fresh.rename(bundle)
    return size


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
