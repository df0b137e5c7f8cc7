"""Stands in for `torch.distributed`, with as much of its TCPStore as the supervisors of several nodes use."""

import contextlib
import json
import socket
import threading


class TCPStore:
    def __init__(self, host, port, is_master, timeout, wait_for_workers=True, master_listen_fd=None):
        if is_master:
            self._values, self._lock = {}, threading.Lock()
            threading.Thread(target=self._accept, args=(master_listen_fd,), daemon=True).start()
        self._link = socket.create_connection((host, port), timeout.total_seconds()).makefile("rw")

    def set(self, key, value):
        self._ask("set", key, value)

    def get(self, key):
        return self._ask("get", key, None).encode()

    def check(self, keys):
        return all(self._ask("get", key, None) is not None for key in keys)

    def add(self, key, amount):
        return int(self._ask("add", key, amount))

    def _ask(self, *request):
        print(json.dumps(request), file=self._link, flush=True)
        if not (line := self._link.readline()):
            raise RuntimeError("Connection reset by peer")
        return json.loads(line)

    def _accept(self, descriptor):
        listener = socket.socket(fileno=descriptor)
        while True:
            threading.Thread(target=self._serve, args=(listener.accept()[0].makefile("rw"),), daemon=True).start()

    def _serve(self, link):
        with contextlib.suppress(OSError, ValueError):
            while line := link.readline():
                verb, key, value = json.loads(line)
                with self._lock:
                    if verb != "get":
                        self._values[key] = value if verb == "set" else str(int(self._values.get(key, 0)) + value)
                    answer = None if verb == "set" else self._values.get(key)
                print(json.dumps(answer), file=link, flush=True)
