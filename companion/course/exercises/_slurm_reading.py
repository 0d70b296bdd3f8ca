"""Read a job script as sbatch, bash and torchrun would, without running any of it."""

import re
import shlex

FIRST_NODE = "node1"
SHORT = {"N": "nodes", "n": "ntasks", "t": "time", "G": "gpus"}
ASSIGNMENT = re.compile(r"(?:export\s+)?(\w+)=(\(.*\)|\"[^\"]*\"|'[^']*'|\S*)\s*(?:#.*)?")

Options = dict[str, str]


def first_fault(script: str, nodes: int, gpus: int, minutes: int, program: str) -> str | None:
    """The first thing that would go wrong, in the order that the script is read."""
    if not re.match(r"#!.*sh\b", script):
        return "a late shebang" if script.lstrip().startswith("#!") else "no shebang"
    if re.search(r"(?<!\$)\{(nodes|gpus|minutes|program)\b", script):
        return "unfilled braces"

    directives: list[str] = []
    commands: list[str] = []
    for line in script.replace("\\\n", " ").splitlines():
        if line.startswith("#SBATCH"):
            if commands:
                return "a late directive"
            directives.append(line.removeprefix("#SBATCH"))
        elif re.match(r"\s+#SBATCH", line):
            return "an indented directive"
        elif re.match(r"\s*#?\s*SBATCH\s+-", line):
            return "a misspelled directive"
        elif line.strip() and not line.lstrip().startswith("#"):
            commands.append(line.strip())
    try:
        request = _options([word for line in directives for word in _words(line)])
        lines = _expanded(commands, nodes, gpus)
    except ValueError:
        return "an open quote"
    return _of_the_request(request, nodes, gpus, minutes) or _of_the_commands(
        lines, request, nodes, gpus, _words(program)
    )


def _of_the_request(request: Options, nodes: int, gpus: int, minutes: int) -> str | None:
    if any("$" in request.get(key, "") for key in ("nodes", "gpus-per-node", "time")):
        return "a variable in a directive"
    if request.get("nodes") != str(nodes):
        return "the wrong nodes"
    on_each = [request.get(key, "") for key in ("gpus-per-node", "gres", "gpus-per-task")]
    counts = [value.rpartition(":")[2] for value in on_each]
    if str(gpus) not in counts and request.get("gpus") != str(nodes * gpus):
        return "the wrong GPUs"
    if "time" not in request:
        return "no time limit"
    return None if _seconds(request["time"]) == 60 * minutes else "the wrong time limit"


def _of_the_commands(
    lines: list[list[str]], request: Options, nodes: int, gpus: int, program: list[str]
) -> str | None:
    if any(words[0].startswith("-") or words == program or " " in words for words in lines):
        return "a broken line"
    launches = [words for words in lines if "torchrun" in words and words[0] != "echo"]
    if not launches:
        return "no torchrun"
    words = launches[0]
    if "srun" not in words[: words.index("torchrun")]:
        return "no srun"
    if len(launches) > 1:
        return "two launches"
    if words[-1] == "&":
        if not any(later[0] == "wait" for later in lines[lines.index(words) :]):
            return "no wait"
        words = words[:-1]

    step = request | _options(words[words.index("srun") + 1 : words.index("torchrun")])
    if step["nodes"] != str(nodes):
        return "the wrong nodes"
    if step.get("ntasks-per-node", "1") != "1" or step.get("ntasks", str(nodes)) != str(nodes):
        return "the wrong tasks"

    rest = words[words.index("torchrun") + 1 :]
    starts = [i for i in range(len(rest)) if rest[i : i + len(program)] == program]
    if not starts:
        return "another program"
    before, after = rest[: starts[0]], rest[starts[0] + len(program) :]
    if after and after[0].startswith("-"):
        return "options after the program"
    if before and re.fullmatch(r"python[\d.]*", before[-1]):
        return "python after torchrun"
    torchrun = {key.replace("_", "-"): value for key, value in _options(before).items()}
    return _of_torchrun(torchrun, nodes, gpus)


def _of_torchrun(options: Options, nodes: int, gpus: int) -> str | None:
    if options.get("nnodes", "1") not in (str(nodes), f"{nodes}:{nodes}"):
        return "the wrong nnodes"
    if options.get("nproc-per-node") not in (str(gpus), "gpu", "auto"):
        return "the wrong ranks"
    if "standalone" in options:
        return "standalone"
    if options.get("rdzv-backend") != "c10d":
        return "no c10d"
    host, _, port = options.get("rdzv-endpoint", "").partition(":")
    if host in ("localhost", "127.0.0.1", "0.0.0.0"):
        return "a rendezvous on localhost"
    if host != FIRST_NODE:
        return "no first node"
    if port and not (port.isdecimal() and 1024 <= int(port) < 65536):
        return "a bad port"
    return None if re.search(r"\d", options.get("rdzv-id", "")) else "no job number"


def _words(line: str) -> list[str]:
    return shlex.split(line, comments=True)


def _options(words: list[str]) -> Options:
    """`--nodes=2`, `--nodes 2`, `-N2` and `-N 2` all give {"nodes": "2"}."""
    found = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
        elif word.startswith("-"):
            name, value = SHORT.get(word[1:2], word[1:2]), word[2:]
        else:
            continue
        found[name] = value or ("" if following.startswith("-") else following)
    return found


def _seconds(time: str) -> int | None:
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        return None
    days, _, clock = time.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _expanded(commands: list[str], nodes: int, gpus: int) -> list[list[str]]:
    """Each command's words, with variables and `$(...)` filled in as on the job's first node."""
    variables = {"RANDOM": "12345"}
    for names, value in [
        ("SLURM_JOB_ID SLURM_JOBID", "4242"),
        ("SLURM_NNODES SLURM_JOB_NUM_NODES", str(nodes)),
        ("SLURM_GPUS_PER_NODE SLURM_GPUS_ON_NODE", str(gpus)),
        ("SLURM_JOB_NODELIST SLURM_NODELIST", f"node[1-{nodes}]"),
        ("SLURMD_NODENAME HOSTNAME", FIRST_NODE),
    ]:
        variables |= dict.fromkeys(names.split(), value)

    def output(found: re.Match[str]) -> str:
        command = found[1] or found[2] or ""
        if re.match(r"\s*scontrol\s+show\s+hostname", command):
            only_one = re.search(r"\|\s*(head\s+-(n\s*)?1\b|sed\s+-n\s+.?1p)", command)
            return FIRST_NODE if only_one else f"{FIRST_NODE},others"
        return FIRST_NODE if re.match(r"\s*hostname\b", command) else "unknown"

    lines = []
    for line in commands:
        line = re.sub(r"\$\(\(.*?\)\)", "29500", line)
        line = re.sub(r"\$\(([^()]*)\)|`([^`]*)`", output, line)
        line = re.sub(r"\$\{(\w+)[^}]*\}|\$(\w+)", lambda v: variables.get(v[1] or v[2], ""), line)
        line = re.sub(r"\bpython[\d.]*\s+-m\s+torch\.distributed\.run\b", "torchrun", line)
        if assigned := ASSIGNMENT.fullmatch(line):
            name, value = assigned.groups()
            is_array = value.startswith("(")
            variables[name] = value.strip("()\"' ").removesuffix(",others" if is_array else "")
        elif words := _words(line):
            lines.append(words)
    return lines
