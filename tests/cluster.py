"""A real Ray cluster that stays on loopback, for tests and benchmarks.

A Ray head probes cloud metadata addresses at start, even with usage statistics off, unless
`~/ray_bootstrap_config.yaml` exists. So the cluster gets a home of its own that holds one.
"""

import contextlib
import os
import sys
from unittest import mock


class LoopbackCluster(contextlib.ExitStack):
    """A head that does no work, and a one-CPU node for each of `cores`, pinned to it."""

    def __init__(self, home, cores):
        super().__init__()
        self.home, self.cores = home, cores

    def __enter__(self):
        assert "ray" not in sys.modules, "Ray reads its settings on import."
        (self.home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # Or a test beside this one would starve the workers.
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "RAY_gcs_rpc_server_reconnect_timeout_s": "5",
        }
        self.enter_context(mock.patch.dict(os.environ, settings))
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        self.callback(self._cluster.shutdown)
        self._cluster.add_node(num_cpus=0, include_dashboard=False)
        self.address = self._cluster.address
        assert self.address.startswith("127.0.0.1:")
        self.nodes = [self.add_node(core) for core in self.cores]
        return self

    def add_node(self, core, gpus=0):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {core})  # The node's processes inherit it.
        try:
            return self._cluster.add_node(num_cpus=1, num_gpus=gpus)
        finally:
            os.sched_setaffinity(0, allowed)

    def kill_node(self, node):
        self._cluster.remove_node(node, allow_graceful=False)

    def kill(self):
        for node in self._cluster.list_all_nodes():
            node.kill_all_processes(check_alive=False)
