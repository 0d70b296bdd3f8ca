import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from companion.course.book import constraints
from tests.book.sample import COURSE

LINES = (COURSE.root / "constraints.txt").read_text(encoding="utf-8").splitlines()
PINS = dict(line.split(";")[0].split("==") for line in LINES if not line.startswith("#"))


def test_every_requirement_is_pinned_within_its_range():
    project = tomllib.loads((COURSE.root / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in map(Requirement, group):
            if (name := canonicalize_name(requirement.name)) not in ("torch", project["name"]):
                assert requirement.specifier.contains(PINS[name]), requirement


def test_no_pin_is_tied_to_one_torch_or_one_index():
    torchs = r"torch.*|.*triton.*|sympy|setuptools|(nvidia|cuda|rocm)-(?!ml-py).*"
    assert [name for name in PINS if re.fullmatch(torchs, name)] == []
    assert [line for line in LINES if re.search(r"^-|://|\+", line)] == []


def test_pins_follow_extras_and_markers_and_stop_at_torch(tmp_path, monkeypatch):
    packages = {
        "toy-course": ["Requires-Dist: toy-course[b]; extra == 'a'", "Requires-Dist: torch"],
        "toy-new": ["Requires-Python: >=3.11.5,!=3.14.1,<4", "Requires-Dist: toy-old"],
        "toy-old": ["Requires-Python: >=3.8", "Requires-Dist: toy-stray; python_version < '3'"],
        "toy-stray": [],
    }
    packages["toy-course"] += ["Requires-Dist: Toy_New; extra == 'b'"]
    packages["toy-course"] += ["Requires-Dist: toy-stray; extra == 'c'"]
    for name, lines in packages.items():
        record = tmp_path / f"{name.replace('-', '_')}-2.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("\n".join([f"Name: {name}", "Version: 2", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    assert list(map(constraints.pin, constraints.needed("toy-course[a]"))) == [
        'toy-new==2; python_full_version != "3.14.1" and python_full_version >= "3.11.5"',
        "toy-old==2",
    ]


def test_the_pinned_protobuf_loads_sentencepieces_own_classes():
    from sentencepiece import sentencepiece_model_pb2

    assert sentencepiece_model_pb2.ModelProto(pieces=[{"piece": "a"}]).pieces[0].piece == "a"
