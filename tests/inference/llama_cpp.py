"""Unpatched llama.cpp, as a judge. Its server listens on loopback, and never outlives a test."""

import json
import os
import shutil
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

import psutil
import pytest

from tests.helpers import free_port, wait_until

WHERE = "llama.cpp is not on PATH: conda-forge has it"


def program(name, reason=WHERE):
    return shutil.which(name) or pytest.skip(reason)


def request(port, path, body=None):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        data = None if body is None else json.dumps(body)
        connection.request("POST" if data else "GET", path, data)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()


@contextmanager
def serving(command, port, health, log, **environment):
    """Yield `post(path, **body)`."""

    def is_ready():
        assert server.poll() is None, log.read_text(errors="replace")
        try:
            return request(port, health)[0] == 200
        except OSError:
            return False

    def post(path, **body):
        status, reply = request(port, path, body)
        assert status == 200, reply
        return json.loads(reply)

    with log.open("wb") as output:
        server = psutil.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
    try:
        wait_until(is_ready)
        yield post
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (server, *server.children(recursive=True)):
                process.kill()
        server.wait()


def llama_server(file, *options):
    port = free_port()
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--threads", "1", "--parallel", "1", "--no-warmup", "--offline", *options]
    return serving(command, port, "/health", file.with_suffix(".log"))
