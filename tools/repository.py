"""Write the project's public address into _config.yml and every lesson.

Colab opens a lesson straight from GitHub, with no build in between, so the committed notebook
itself has to know where to install the course from.
"""

import re

from companion.course.book import lesson
from companion.errors import CompanionError
from companion.files import write_text
from tools.project import Project, web_address

URL_SETTING = re.compile(r"^(repository:.*\n(?:[ #].*\n)*? +url:).*$", re.MULTILINE)


def stamp(project: Project, url: str) -> int:
    """Return the number of lessons that changed. An empty address unsets it."""
    url = web_address(url)
    if url and not re.fullmatch(r"https://[\w.:-]+(/[\w.~-]+){2,}", url):
        raise CompanionError(
            f"{url} is not a repository's web address. Write it as https://HOST/OWNER/NAME."
        )
    config = project.root / "_config.yml"
    text, found = URL_SETTING.subn(rf'\1 "{url}"', config.read_text(encoding="utf-8"))
    if not found:
        raise CompanionError("_config.yml has no `url:` under `repository:`. Add one.")
    notebooks = {path: lesson.read(path) for path in map(project.notebook, project.lessons())}
    write_text(config, text)
    changed = 0
    for path, notebook in notebooks.items():
        if (stamped := lesson.reader_copy(notebook, url)) != notebook:
            lesson.write(path, stamped)
            changed += 1
    return changed
