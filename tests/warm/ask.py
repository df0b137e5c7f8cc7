"""`python ask.py SOCKET COMMAND...` has server.py run that command with these variables, streams, folder and limit."""

import json
import os
import resource
import socket
import sys

folder = os.getcwd()
with socket.socket(socket.AF_UNIX) as connection:
    os.chdir(os.path.dirname(sys.argv[1]))  # a socket's path must be short
    connection.connect(os.path.basename(sys.argv[1]))
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = [sys.argv[2:], dict(os.environ), folder, resource.getrlimit(resource.RLIMIT_DATA)]
    connection.sendall(json.dumps(request).encode() + b"\n")
    sys.exit(int(connection.recv(16)))
