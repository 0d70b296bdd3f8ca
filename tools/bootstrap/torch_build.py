"""Which build of PyTorch suits this machine, and whether its index can be reached."""

import os
import platform
import re
import subprocess
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path

TESTED_VERSION = "2.13.0"
INDEXES = "https://download.pytorch.org/whl"
AMD_INDEX = "https://stable.repo.amd.com/rocm/whl-next"
SECONDS_TO_REACH = 5

# A build has kernels for some targets only. These are PYTORCH_ROCM_ARCH in PyTorch's build scripts.
PYTORCH_TARGETS = {
    *("gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030"),
    *("gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1200", "gfx1201"),
}
# Windows gives a GPU's name, and not its target. One series has several, so it gets them all.
RADEONS = {
    r"RX 5\d{3}|PRO W5\d{3}": ["gfx1010", "gfx1011", "gfx1012"],
    r"RX 6\d{3}|PRO W6\d{3}": ["gfx1030", "gfx1031", "gfx1032", "gfx1034"],
    r"RX 7\d{3}|PRO W7\d{3}": ["gfx1100", "gfx1101", "gfx1102"],
    r"RX 9\d{3}|PRO R9\d{3}": ["gfx1200", "gfx1201"],
    r"7[468]0M": ["gfx1103"],
    r"8[4689]0M|80[456]0S": ["gfx1150", "gfx1151", "gfx1152"],
}
# What we take from AMD's index. Older Ryzen graphics, such as gfx1036, are left to the CPU.
AMD_TARGETS = {"gfx908", "gfx90a", "gfx942", "gfx950"}.union(*RADEONS.values())


@dataclass(frozen=True)
class Build:
    hardware: str
    index: str | None  # the name of PyTorch's index, or "amd"; None where PyPI has the right build
    package: str = "torch"
    advice: str = ""


CPU = Build("the CPU", "cpu")


def choose_build() -> Build:
    system = platform.system()
    if system == "Darwin":
        return Build("this Mac", None)
    if gpus := nvidia_gpus():
        return Build("your NVIDIA GPU", cuda_index(gpus))
    if system == "Linux" and platform.machine() == "x86_64":
        return build_for_linux(linux_targets())
    if system == "Windows" and (targets := windows_targets()):
        return from_amd(targets)
    return CPU


def build_for_linux(targets: set[str]) -> Build:
    """PyTorch's own build, unless only AMD's can drive one of the GPUs."""
    if targets & (AMD_TARGETS - PYTORCH_TARGETS):
        return from_amd(targets & AMD_TARGETS)
    if targets & PYTORCH_TARGETS or "unknown" in targets:
        return Build("your AMD GPU", "rocm7.2")
    if not targets:
        return CPU
    advice = (
        f"PyTorch's ROCm build has no kernels for your AMD graphics ({', '.join(sorted(targets))}),"
        " so the course will run on the CPU. book/install.md says what else you can try."
    )
    return Build(CPU.hardware, CPU.index, advice=advice)


def from_amd(targets: set[str]) -> Build:
    """On AMD's index, each target's kernels are an extra."""
    extras = ",".join(f"device-{target}" for target in sorted(targets))
    return Build("your AMD GPU", "amd", f"torch[{extras}]")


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


def linux_targets(root: Path = Path("/")) -> set[str]:
    """ROCm's kernel driver lists CPUs and GPUs alike; only a GPU has SIMD units."""
    if not (root / "dev/kfd").exists():
        return set()
    targets = set()
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        try:
            lines = node.read_text(encoding="ascii").splitlines()
        except OSError:  # a container is refused the GPUs that it was not given
            continue
        properties = dict(line.partition(" ")[::2] for line in lines)
        if int(properties.get("simd_count", 0)):
            targets.add(target_of(int(properties.get("gfx_target_version", 0))))
    return targets


def target_of(version: int) -> str:
    """The driver writes gfx90c as 90012. Under an override, a GPU runs another's kernels."""
    major, minor, step = version // 10_000, version // 100 % 100, version % 100
    override = os.environ.get("HSA_OVERRIDE_GFX_VERSION", "")
    if re.fullmatch(r"\d+\.\d+\.\d+", override):
        major, minor, step = map(int, override.split("."))
    return f"gfx{major}{minor:x}{step:x}" if major else "unknown"


def windows_targets() -> set[str]:
    query = ["powershell", "-NoProfile", "-Command", "(Get-CimInstance Win32_VideoController).Name"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, errors="replace", timeout=30)
    except (OSError, subprocess.SubprocessError):
        return set()
    targets: set[str] = set()
    for series, its_targets in RADEONS.items():
        if re.search(rf"Radeon.*\b({series})", answer.stdout, re.IGNORECASE):
            targets.update(its_targets)
    return targets


def index_url(name: str) -> str:
    if name == "amd":
        return (os.environ.get("COMPANION_AMD_INDEX") or AMD_INDEX).rstrip("/")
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
