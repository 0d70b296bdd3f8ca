"""Serve a built book on loopback."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

NOT_BUILT_YET = b"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="refresh" content="2"><meta name="color-scheme" content="light dark">
<title>Build a Llama</title>
<p style="font: 1.2rem system-ui; margin: 20vh 1rem; text-align: center">
The book is being rendered. It will appear here in a few seconds.</p></html>"""


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self) -> None:
        if Path(self.directory, "index.html").is_file():
            super().do_GET()
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(NOT_BUILT_YET)

    def end_headers(self) -> None:
        self.send_header("Cache-Control", "no-cache")  # pages change as lessons finish
        super().end_headers()

    def handle(self) -> None:
        with suppress(ConnectionError):  # the reader went to another page
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Leave the terminal to the lessons' progress."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 64
    allow_reuse_address = os.name != "nt"  # there it would share a port that is in use


@contextmanager
def serving(folder: Path, port: int = 0) -> Iterator[str]:
    """Yield the book's address: on `port` if that is free, or else on any other."""
    handler = partial(_Handler, directory=str(folder))
    try:
        server = _Server(("127.0.0.1", port), handler)
    except OSError:
        server = _Server(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}/"
    finally:
        server.shutdown()
        server.server_close()
