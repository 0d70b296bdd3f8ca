"""Which build of PyTorch suits this machine, and whether its index can be reached."""

import os
import platform
import subprocess
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path

TESTED_VERSION = "2.13.0"
INDEXES = "https://download.pytorch.org/whl"
SECONDS_TO_REACH = 5


@dataclass(frozen=True)
class Build:
    hardware: str
    index: str | None  # the name of PyTorch's index; None where PyPI has the right build


def choose_build() -> Build:
    system = platform.system()
    if system == "Darwin":
        return Build("this Mac", None)
    if gpus := nvidia_gpus():
        return Build("your NVIDIA GPU", cuda_index(gpus))
    if system == "Linux" and platform.machine() == "x86_64" and has_amd_gpu():
        return Build("your AMD GPU", "rocm7.2")
    return Build("the CPU", "cpu")


def nvidia_gpus() -> list[tuple[int, float]]:
    """The driver's major version and the compute capability, for each GPU."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True)
        rows = [line.split(",") for line in answer.stdout.strip().splitlines()]
        return [(int(driver.split(".")[0]), float(capability)) for driver, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def cuda_index(gpus: list[tuple[int, float]]) -> str:
    """Follows `torch.cuda.PYTORCH_RELEASES_CODE_CC`: 12.6 ends at Hopper, 13 starts at Turing."""
    if all(driver >= 580 and capability >= 7.5 for driver, capability in gpus):
        return "cu130"
    return "cu129" if any(capability >= 10 for _, capability in gpus) else "cu126"


def has_amd_gpu(root: Path = Path("/")) -> bool:
    """ROCm's kernel driver lists CPUs and GPUs alike; only a GPU has SIMD units."""
    if not (root / "dev/kfd").exists():
        return False
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        try:
            lines = node.read_text(encoding="ascii").splitlines()
        except OSError:  # a container is refused the GPUs that it was not given
            continue
        if any(line.startswith("simd_count ") and line.split()[1] != "0" for line in lines):
            return True
    return False


def index_url(name: str) -> str:
    return f"{(os.environ.get('COMPANION_TORCH_INDEX') or INDEXES).rstrip('/')}/{name}"


def reachable(index: str, seconds: float = SECONDS_TO_REACH) -> bool:
    """Ask once, briefly. Left to find out for itself, pip retries for minutes."""
    answered = threading.Event()

    def ask() -> None:
        try:
            with urllib.request.urlopen(f"{index}/torch/", timeout=seconds):
                answered.set()
        except (OSError, ValueError):
            return

    # A thread, because a socket's timeout does not cover looking up the name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    return answered.is_set()


def fallback_drives(build: Build) -> bool:
    """PyPI's torch is built for CUDA 13 on Linux, and for the CPU alone on Windows."""
    return build.index in (None, "cpu") or (build.index == "cu130" and platform.system() == "Linux")
