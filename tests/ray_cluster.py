"""A Ray cluster of two nodes that stays on loopback. Run as a script, with `environment`.

It prints its address. A line on stdin kills the second node, and the end of stdin stops the rest.
"""

import os
import secrets
import sys


def environment(folder):
    return os.environ | {
        # Without this, Ray swaps 127.0.0.1 for the address on its route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
        "RAY_enable_worker_prestart": "0",
    }


if __name__ == "__main__":
    from unittest import mock

    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    node = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "include_log_monitor": False}
    # Even with the dashboard and usage statistics off, this server would ask cloud metadata
    # addresses where it is, and tell Ray's makers that statistics are off.
    with mock.patch.object(Node, "start_api_server"):
        cluster = Cluster(
            True, head_node_args=node | {"include_dashboard": False, "no_monitor": True}
        )
    os.environ["ON_SECOND_NODE"] = "1"
    second = cluster.add_node(**node)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(second, allow_graceful=False)
    cluster.shutdown()
