# Setup: loads the course. Where it is missing, as on Colab, this installs it first.
import importlib.metadata
import importlib.util
import subprocess
import sys

REPOSITORY = ""
if importlib.util.find_spec("companion") is None:
    if not REPOSITORY:
        raise SystemExit(
            "The course is not installed here. Set REPOSITORY above to its git address and run "
            "this cell again, or open the lesson with `python run.py lab` in the course's folder."
        )
    packages = [f"build-a-llama[lessons] @ git+{REPOSITORY}"]
    if importlib.util.find_spec("torch"):  # keep the build that suits this machine's GPU
        packages.append(f"torch=={importlib.metadata.version('torch')}")
    command = [sys.executable, "-m", "pip", "install", "--quiet", *packages]
    if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(f"pip could not install the course:\n{pip.stderr}")
    importlib.invalidate_caches()

# Before PyTorch is imported, this tells its threads to share the cores with other programs.
import companion  # noqa: E402, F401
