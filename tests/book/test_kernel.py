"""The kernel that lessons run in, and how its client reaches it."""

import socket
import tempfile
from contextlib import ExitStack, contextmanager

import pytest
from jupyter_client.manager import start_new_kernel
from jupyter_client.provisioning import LocalProvisioner

from companion.course.book.kernel import own_kernel

has_socket_files = pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="no Unix sockets")


@contextmanager
def kernel():
    manager, client = start_new_kernel(kernel_name="python3")
    try:
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def printed(client, source):
    messages = []
    client.execute_interactive(source, output_hook=messages.append)
    return "".join(message["content"].get("text", "") for message in messages)


@has_socket_files
def test_a_kernel_starts_though_another_program_takes_its_ports_first(monkeypatch):
    launch = LocalProvisioner.launch_kernel

    async def launch_too_late(self, *arguments, **options):
        if self.connection_info["transport"] == "tcp":
            address = ("127.0.0.1", self.connection_info["shell_port"])
            taken.enter_context(socket.create_server(address))
        return await launch(self, *arguments, **options)

    monkeypatch.setattr(LocalProvisioner, "launch_kernel", launch_too_late)
    with ExitStack() as taken, own_kernel(), kernel() as (_, client):
        assert printed(client, "print(6 * 7)") == "42\n"


def test_two_kernels_stay_apart_and_one_can_restart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with own_kernel(), kernel() as (manager, first), kernel() as (_, second):
        printed(first, "name = 'first'")
        printed(second, "name = 'second'")
        assert printed(first, "print(name)") == "first\n"
        manager.restart_kernel(now=True)
        first.wait_for_ready()
        assert printed(first, "print('name' in dir())") == "False\n"
        assert printed(second, "print(name)") == "second\n"
        assert list(tmp_path.iterdir()) == []


def test_a_temporary_folder_too_deep_for_a_socket_file_still_works(tmp_path, monkeypatch):
    deep = tmp_path / ("long name " * 12).strip()
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with own_kernel(), kernel() as (manager, client):
        assert (manager.transport, manager.ip) == ("tcp", "127.0.0.1")
        assert printed(client, "print(6 * 7)") == "42\n"
