"""Holds a network namespace, and a Ray cluster in it once asked. One JSON order a line, each answered with a line."""

import fcntl
import json
import os
import socket
import struct
import sys

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if "--raise-loopback" in sys.argv:
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
print("null", file=answers)
cluster, nodes = None, {}
for order, name, options in map(json.loads, sys.stdin):
    from ray.cluster_utils import Cluster

    cluster = cluster or Cluster(enable_token_auth=False)
    if order == "add":
        os.environ["STAND_IN_NODE"] = name
        nodes[name] = cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, **options)
    else:
        cluster.remove_node(nodes.pop(name), allow_graceful=False)
    print(json.dumps(cluster.address), file=answers)
if cluster:
    cluster.shutdown()
