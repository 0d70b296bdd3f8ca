"""As much of the hub as `datasets` needs to stream files, served on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

NAME, COMMIT, OLDER = "example/tales", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.tokens.add(self.headers["Authorization"])
        self.commit = OLDER if OLDER in path else COMMIT
        if self.server.newest == OLDER and COMMIT not in path:
            self.commit = OLDER
        files = self.files = self.server.older if self.commit == OLDER else self.server.files
        file = path.rpartition("/")[2]
        entries = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
        if NAME not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and file in files:
            self.send_file(file)
        elif "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.reply(200, json.dumps([e for e in entries if e["path"] in asked]).encode())
        elif "/tree/" in path and file in (self.commit, "main"):
            self.reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in files]
            self.reply(
                200, json.dumps({"id": NAME, "sha": self.commit, "siblings": siblings}).encode()
            )
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET

    def send_file(self, name):
        self.server.fetched.append(name)
        if name in self.server.broken:
            self.close_connection = True
            return
        body = self.files[name]
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        part = body[int(first) : int(last or len(body)) + 1]
        trickle = int(first) > 2**20 and len(part) > 2**20  # as a real connection would lag behind
        code = 206 if "Range" in self.headers else 200
        self.reply(code, part, {"ETag": name}, 8 if trickle else 2**30)

    def reply(self, code, body, headers=(), piece=2**30):
        self.send_response(code)
        for key, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": self.commit,
            **dict(headers),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(ConnectionError):  # the reader has all that it wants
                for start in range(0, len(body), piece):
                    self.wfile.write(body[start : start + piece])

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(files):
    """The connection drops on any file named in the server's `broken`.

    It may have a second commit, `OLDER`, with the files in `older`. `tokens` has those it was sent.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.broken, server.fetched = files, set(), []
        server.newest, server.older, server.tokens = COMMIT, {}, set()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
