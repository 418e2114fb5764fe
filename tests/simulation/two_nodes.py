"""A Ray cluster of two one-core nodes on loopback. Prints its address, and stays up until its input closes."""

import os
import sys
from unittest import mock

os.environ.update(RAY_USAGE_STATS_ENABLED="0")

if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    # This process of Ray's would probe cloud metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        cluster = Cluster()
        unneeded = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=200_000_000, **unneeded)
    try:
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
