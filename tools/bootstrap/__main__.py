"""Read the command line, bring .venv up to date, and hand over to the Python inside it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from .arguments import reader_parser
from .environment import Environment, InstallError


def main() -> int:
    arguments = reader_parser("python run.py")[0].parse_args()  # a typo should not cost an install
    root = Path(__file__).resolve().parents[2]
    environment = Environment(root)
    try:
        environment.prepare(arguments.command)
    except InstallError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. The same command goes on from here.", file=sys.stderr)
        return 130

    os.chdir(root)
    command = [str(environment.python), "-m", "tools", *sys.argv[1:]]
    if os.name != "nt":
        os.execv(command[0], command)
    # Windows has no exec. Ctrl-C reaches the child too, so wait while it tidies up.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main())
