import pytest

from companion.errors import CompanionError
from tests.book.sample import COURSE
from tools import browser
from tools.server import serving


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Where a test's course goes: a path with a space and a letter outside ASCII."""
    monkeypatch.delenv("COMPANION_REPOSITORY", raising=False)
    return tmp_path / "my course é"


@pytest.fixture(scope="session")
def chromium_path():
    try:
        return browser.find_chromium()
    except CompanionError as error:
        pytest.skip(str(error))


@pytest.fixture
def chromium(chromium_path):
    with browser.chromium() as running:
        yield running


@pytest.fixture(scope="session")
def book_folder():
    if not (COURSE.build / "html" / "index.html").is_file():
        pytest.skip("the book is not built; `python run.py test --all` builds it first")
    return COURSE.build / "html"


@pytest.fixture(scope="module")
def book(book_folder):
    with serving(book_folder) as address:
        yield address
