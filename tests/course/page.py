"""What the tests of the model in the page share."""

import random
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from companion.errors import CompanionError
from companion.model import save_model
from companion.tokenizer import save_tokenizer
from companion.tokenizer.chat import CONTROL_TOKENS
from tests.helpers import random_llama, story_texts
from tools.browser import chromium, find_chromium, visit

PATIENCE = 120_000  # milliseconds
MARKUP = '</script><script>window.ran=1</script><img src=x onerror="window.ran=1">'
PIECES = [
    *story_texts(3)[0].split(),
    *CONTROL_TOKENS,
    *["<unk>", "<0x41>", MARKUP, "'s", "'ll", "'S", "n't", "1234", "3.14", "x²", "٣٤", "Ⅷ"],
    *["你好", "小狐狸在河边", "。", "مرحبا", "नमस्ते", "é", "e\u0301", "🙂", "👩‍👩‍👧", "🇳🇿", "𠀀"],
    *[" ", " ", " ", "  ", "    ", "\n", "\r\n", "\t", "\0", "\x1c", "\x85", "\xa0", "▁", "Ġ"],
    *["\u2028", "\u3000", "\u200b", "\ufeff", "\u180e", "aaaaa", "!!!", "..."],
]


def awkward_strings(count, seed=0):
    pick = random.Random(seed)
    return ["".join(pick.choices(PIECES, k=pick.randrange(16))) for _ in range(count)]


def save(folder, tokenizer, model=None, **changes):
    save_model(model or random_llama(**{"vocab_size": tokenizer.vocab_size} | changes), folder)
    save_tokenizer(tokenizer, folder)
    return folder


@contextmanager
def chromium_or_skip():
    try:
        find_chromium()
    except CompanionError as error:
        pytest.skip(str(error))
    with chromium() as browser:
        yield browser


@contextmanager
def opened(browser, file, **look):
    """The file's page, once its views have drawn. It may not use the network, or have an error."""
    with visit(browser, file.as_uri(), **look) as seen:
        seen.page.locator(".live-view > *").first.wait_for(state="attached")
        expect(seen.page.locator("[aria-busy=true]")).to_have_count(0, timeout=PATIENCE)
        yield seen.page
        assert seen.errors + seen.outside == []


def ask(page, job, **given):
    """The last update of a job in worker.js."""
    script = "(card, [job, input]) => card.model.ask(job, input)"
    return page.locator(".live-card").first.evaluate(script, [job, given])
