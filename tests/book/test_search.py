"""The search, in a book that is opened as a file: no server, and no network."""

import pytest

from tests.book.sample import code, course, notebook, prose, solution
from tools import browser
from tools.render import render

pytestmark = pytest.mark.browser

# What a reader types or pastes, under the section of Troubleshooting that has its cure. Each error
# is worded as its library words it, with other numbers than the page's, and often at more length.
CURES = {
    "running-out-of-memory": [
        "out of memory",
        "OOM",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 254.00 MiB. GPU 2 has a "
        "total capacity of 39.39 GiB of which 217.06 MiB is free. Including non-PyTorch memory, "
        "this process has 39.16 GiB memory in use. Of the allocated memory 31.28 GiB is allocated "
        "by PyTorch, and 1.20 GiB is reserved by PyTorch but unallocated.",
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 39.41 GiB",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't "
        "allocate memory: you tried to allocate 4000000000000 bytes. Error code 12 (Cannot "
        "allocate memory)",
    ],
    "killed-or-the-kernel-died": ["Killed"],
    "several-gpus-hang": [
        "NCCL timeout",
        "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=18, "
        "OpType=BROADCAST, NumelIn=9687, NumelOut=9687, Timeout(ms)=600000) ran for 600027 "
        "milliseconds before timing out.",
    ],
    "the-loss-is-nan": [
        "loss is nan",
        "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
    ],
    "the-gpu-is-seen-but-its-first-kernel-fails": [
        "RuntimeError: HIP error: invalid device function",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
        "Memory access fault by GPU node-4 (Agent handle: 0x26ff9f00) on address 0x7edbdee00000. "
        "Reason: Unknown.",
    ],
    "the-gpu-is-not-used": ["AssertionError: Torch not compiled with CUDA enabled"],
    "shared-memory-runs-out": [
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:81, unhandled system "
        "error (run with NCCL_DEBUG=INFO for details), NCCL version 2.21.5",
    ],
    "the-ranks-cannot-connect": [
        "The server socket has failed to listen on any local network address. port: 29400, "
        "useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use",
    ],
    "devices-or-dtypes-do-not-match": [
        "RuntimeError: Expected all tensors to be on the same device, but found at least two "
        "devices, cuda:1 and cuda:0!",
    ],
    "an-index-is-out-of-range": [
        'Traceback (most recent call last):\n  File "companion/train/loop.py", line 60, in train\n'
        '    loss = objective(batch)\n  File "companion/model/llama.py", line 150, in forward\n'
        "    x = self.embed_tokens(tokens)\nIndexError: index out of range in self",
    ],
}
# The installed PyTorch raises these itself.
MISTAKES = {
    "torch.ones(3, 7) @ torch.ones(4, 7)": "shapes-do-not-match",
    "torch.ones(2, 9) + torch.ones(2, 4)": "shapes-do-not-match",
    "torch.ones(6, 7).view(4, 8)": "shapes-do-not-match",
    "torch.ones(2, 2) @ torch.ones(2, 2).double()": "devices-or-dtypes-do-not-match",
    "torch.ones(1).backward()": "the-backward-pass-fails",
    "F.cross_entropy(torch.ones(1, 3), torch.tensor([7]))": "an-index-is-out-of-range",
}
CHINESE = notebook(
    prose("## 注意事项\n\n请留意力度。内存和显卡都很重要，不要满足于默认设置。"),
    prose("## 多头注意力\n\n每个词都会查看它前面的词。RoPE只旋转查询和键。"),
    prose("## 训练出错时\n\n如果显存不足，就把`micro_batch_size`减半。"),
    prose('## Markup\n\nThere is room for `<img src=x onerror="window.ran = 1">` as text.'),
    code("shown = 1"),
    solution("giveaway = 1"),
    title="第一课",
)


def search(page, query):
    """The results' addresses, without their folders."""
    if not page.locator("#pst-search-dialog").is_visible():
        page.keyboard.press("Control+k")
    page.locator("#search-status").evaluate("status => status.textContent = ''")
    page.get_by_role("searchbox").fill(query)
    page.locator("#search-status").filter(has_text=("Best match")).or_(
        page.get_by_text("Nothing found")
    ).wait_for()
    links = page.eval_on_selector_all("#search-results a", "links => links.map(a => a.href)")
    return [link.rpartition("/")[2] for link in links]


def error_of(mistake):
    import torch

    with pytest.raises((RuntimeError, IndexError)) as error:
        eval(mistake, {"torch": torch, "F": torch.nn.functional})
    return f"{error.typename}: {error.value}"


def test_the_cure_comes_first(book_folder, chromium):
    cures = {query: place for place, queries in CURES.items() for query in queries}
    cures |= {error_of(mistake): place for mistake, place in MISTAKES.items()}
    with browser.visit(chromium, (book_folder / "book/welcome.html").as_uri()) as seen:
        first = {query: search(seen.page, query)[0] for query in cures}
        assert first == {query: f"troubleshooting.html#{place}" for query, place in cures.items()}
        # A topic still leads to its lesson, and a name to its reference.
        assert search(seen.page, "RoPE")[0].startswith("rope.html")
        assert search(seen.page, "attention")[0].startswith("attention.html")
        assert search(seen.page, "load_tokenizer")[0].endswith(".load_tokenizer")
        assert seen.errors + seen.outside == []


def test_a_keyboard_on_a_phone_opens_the_section(book_folder, chromium):
    with browser.visit(chromium, (book_folder / "book/install.html").as_uri(), width=375) as seen:
        page = seen.page
        second = search(page, "out of memory")[1]
        dialog = page.locator("#pst-search-dialog").bounding_box()
        assert 0 <= dialog["x"] < dialog["x"] + dialog["width"] <= 375
        assert dialog["y"] + dialog["height"] <= 900
        assert page.locator("input[type=search]").count() == 1
        for key in ("ArrowDown", "ArrowDown"):
            page.keyboard.press(key)
        assert page.evaluate("document.activeElement.href").endswith(second)
        for key in ("ArrowUp", "Enter"):
            page.keyboard.press(key)
        page.wait_for_url("**/troubleshooting.html#running-out-of-memory")
        page.wait_for_function(
            "() => document.elementFromPoint(100, 250).closest('#running-out-of-memory')"
        )


def test_the_index_is_loaded_only_by_a_search(book, chromium):
    loaded = "performance.getEntriesByType('resource').filter(r => /search.?index/.test(r.name))"
    with browser.visit(chromium, f"{book}book/install.html") as seen:
        assert seen.page.evaluate(f"{loaded}.length") == 0
        search(seen.page, "one")
        search(seen.page, "two")
        assert seen.page.evaluate(f"{loaded}.length") == 1


def test_chinese_whole_words_and_markup(root, chromium):
    project = course(root, first=CHINESE)
    assert render(project) == []
    address = (project.build / "html" / "search.html").as_uri()
    with browser.visit(chromium, f"{address}?q=注意力") as seen:
        page = seen.page
        headings = page.locator("#search-results strong")
        assert headings.first.inner_text() == "多头注意力"
        for query, heading in [
            ("显存不足", "训练出错时"),
            ("rope", "多头注意力"),
            ("mark", "Markup"),
        ]:
            search(page, query)
            assert headings.all_inner_texts() == [heading]
        assert search(page, "shown") == search(page, "room") == ["first.html#markup"]
        assert search(page, "OOM") == search(page, "giveaway") == []

        for query in ('<img src=x onerror="window.ran = 1">', "<u>zzz</u>"):
            search(page, query)
            assert query in page.locator("#pst-search-dialog").inner_text()
            assert page.locator("#pst-search-dialog :is(img, u)").count() == 0

        search(page, "显存不足")
        page.keyboard.press("Enter")
        page.wait_for_url("**/first.html#*")
        assert page.locator(":target > h2").inner_text().startswith("训练出错时")
        assert seen.errors + seen.outside == []
