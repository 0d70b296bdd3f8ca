"""For whoever writes a lesson: run it, render it, check it and photograph it."""

from pathlib import Path

from companion.errors import CompanionError, did_you_mean
from tools import conventions
from tools.audit import audit, inaccessible
from tools.browser import chromium, find_chromium, photograph, visit
from tools.execute import refresh
from tools.outputs import Outputs
from tools.project import Project
from tools.render import render_alone
from tools.server import serving


def preview(project: Project, notebook: Path) -> int:
    """Each lesson has a build folder of its own, so that several can be previewed at once."""
    name = project.lesson_at(notebook)
    find_chromium()  # before the lesson's minutes are spent
    folder = project.build / "preview" / notebook.stem
    build = folder / "_build"
    faults = conventions.problems(project, name)
    if error := refresh(project, name, Outputs(build)):
        faults.append(error)
    faults += render_alone(project, name, build)
    with serving(build / "html") as address, chromium() as browser:
        with visit(browser, f"{address}{name}.html") as seen:
            faults += audit(seen) + inaccessible(seen.page, [])
        pictures = photograph(browser, f"{address}{name}.html", folder / notebook.stem)
    print(f"Page: {build / 'html' / name}.html", "Screenshots:", *pictures, sep="\n")
    print(*(f"Problem: {fault}" for fault in faults) if faults else ["No problems."], sep="\n")
    return 1 if faults else 0


def screenshot(project: Project, wanted: list[str]) -> int:
    html = project.build / "html"
    pages = {page: page for page in project.pages()} | {Path(p).name: p for p in project.pages()}
    names = [Path(word).with_suffix("").as_posix() for word in wanted] or project.pages()
    for name in names:
        if name not in pages:
            raise CompanionError(f"The book has no page {name}. {did_you_mean(name, pages)}")
        if not (html / f"{pages[name]}.html").is_file():
            raise CompanionError(f"{name} is not built yet. Run: python run.py book --build")
    with serving(html) as address, chromium() as browser:
        for page in (pages[name] for name in names):
            stem = project.build / "screenshots" / page
            print(*photograph(browser, f"{address}{page}.html", stem), sep="\n", flush=True)
    return 0
