"""The nodes' store, on loopback."""

import json
import socket
import time
from multiprocessing.connection import Connection

import psutil
import pytest

from swiftguard.core import Meeting
from swiftguard.nodes import links, server
from swiftguard.nodes.store import NoStore, SocketStore
from tests.fakes.machine import wait_until
from tests.ports import free_ports

KEY = b"the job's key"


@pytest.fixture
def port():
    return free_ports()


@pytest.fixture
def store(port, monkeypatch):
    monkeypatch.setattr(server, "_RETURN_SECONDS", 0.3)
    opened = []

    def make(hosts, key=KEY):
        opened.append(SocketStore("127.0.0.1", port, key, hosts=hosts))
        opened[-1].exchange({}, [], {})
        return opened[-1]

    yield make
    for own in opened:
        own.close()


def test_the_first_to_come_holds_the_store_and_the_others_are_numbered(store):
    assert [store(None).place("places") for _ in range(3)] == [0, 1, 2]


def test_it_listens_on_the_masters_address_only(store, port):
    store(True)
    listening = [own.laddr for own in psutil.Process().net_connections() if own.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


def test_a_node_with_another_key_is_told_so(store):
    store(True)
    with pytest.raises(NoStore, match="same SWIFTGUARD_PEER_KEY"):
        store(False, b"another")


def test_a_message_without_the_key_is_refused(store, port):
    host = store(True)
    with Connection(socket.create_connection(("127.0.0.1", port)).detach()) as keyless:
        keyless.recv_bytes()
        keyless.send_bytes(json.dumps({"set": {"a": "1"}, "get": [], "count": [], "will": {}}).encode())
        assert keyless.recv_bytes() == b"#FAILURE#"
    assert host.exchange({}, ["a"], {}) == {}


@pytest.mark.slow
def test_a_silent_connection_holds_up_no_node_and_is_dropped(store, port, monkeypatch):
    monkeypatch.setattr(links, "HANDSHAKE_SECONDS", 1)
    store(True).exchange({"a": "1"}, [], {})
    with Connection(socket.create_connection(("127.0.0.1", port)).detach()) as silent:
        silent.recv_bytes()
        assert store(False).exchange({}, ["a"], {}) == {"a": "1"}
        assert not silent.poll()
        with pytest.raises(EOFError):
            silent.recv_bytes()


def test_a_node_that_is_gone_leaves_its_will(store):
    host = store(True)
    other = store(False)
    other.exchange({"beat": "alive"}, [], {"beat": "dead"})
    other.close()
    assert wait_until(lambda: host.exchange({}, ["beat"], {}) == {"beat": "dead"}, 10)


def test_so_does_node_0(store):
    host = store(True)
    host.exchange({"beat": "alive"}, [], {"beat": "dead"})
    other = store(False)
    host.close()
    assert wait_until(lambda: other.exchange({}, ["beat"], {}) == {"beat": "dead"}, 10)


def test_a_node_that_connects_again_is_not_taken_for_dead(store):
    host = store(True)
    broken = store(False)
    broken.exchange({"beat": "1"}, [], {"beat": "dead"})
    broken.close()
    time.sleep(0.1)
    store(False).exchange({"beat": "2"}, [], {})
    time.sleep(0.5)
    assert host.exchange({}, ["beat"], {}) == {"beat": "2"}


def test_the_key_is_the_variables_or_else_the_jobs():
    first = Meeting("127.0.0.1", 29500, 2, 0, 1)
    second = Meeting("localhost", 29500, 2, 1, 1)
    assert links.key_of(first, {}) == links.key_of(second, {})
    assert links.key_of(first, {}) != links.key_of(Meeting("127.0.0.1", 29600, 2, 0, 1), {})
    assert links.key_of(first, {}) != links.key_of(first, {"SWIFTGUARD_PEER_KEY": "chosen"})
