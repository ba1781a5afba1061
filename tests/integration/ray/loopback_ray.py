"""A real Ray cluster that reaches nothing but loopback, in a process of its own.

Left to itself, Ray's head asks the clouds' metadata addresses where it runs, and reports to Ray's makers
even with statistics off. A bootstrap file in HOME stops the first, and a listener here takes the second.

To run a command beside such a cluster of one node:
python tests/integration/ray/loopback_ray.py kvrelay bench ray
"""

import contextlib
import http.server
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from node_runtime.hardware.cuda_driver import device_count


class _ReportSink(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class LoopbackRay:
    """`hosts` has each Ray node's resources, the head's first. Run commands with `environment`."""

    def __init__(self, hosts, **variables):
        self._stack = contextlib.ExitStack()
        # Short, because Ray's sockets are under it.
        self.home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}\n")
        sink = self._stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), _ReportSink))
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        self._stack.callback(sink.shutdown)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.upper().endswith("_PROXY") and not name.startswith(("RAY_", "KVRELAY_"))
        } | {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{sink.server_port}/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # or a busy machine starves them
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            **variables,
        }
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.environment,
        )
        self._stack.enter_context(self._process)  # closes its input, and waits while it stops Ray
        try:
            for resources in hosts:
                self.address = self.call("add_host", resources)
        except BaseException:
            self._stack.close()
            raise

    def call(self, method, *arguments):
        """Calls a method of `_Operator`."""
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stack.close()


class _Operator:
    def __init__(self):
        from ray.cluster_utils import Cluster

        self.cluster = Cluster()

    def add_host(self, resources):
        import ray

        is_head = self.cluster.head_node is None
        # A host that refuses connections is given up on sooner. A slow one still gets Ray's 10 s.
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        head = {"include_dashboard": False, "_system_config": checks | {"enable_worker_prestart": False}}
        self.cluster.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=resources.pop("CPU"),
            num_gpus=resources.pop("GPU", 0),
            resources={"TPU": 0, **resources},
            **(head if is_head else {}),
        )
        if is_head:
            ray.init(self.cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
        return self.cluster.address

    def remove_host_of(self, pid):
        """As a power cut would: every process at once, with no goodbye."""
        ancestors = {each.pid for each in psutil.Process(pid).parents()}
        for node in list(self.cluster.worker_nodes):
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            if raylet.pid in ancestors:
                for process in [raylet, *raylet.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                self.cluster.remove_node(node, allow_graceful=False)
                return True
        return False

    def groups(self):
        import ray

        table = ray.util.placement_group_table().values()
        return {
            each["name"]: {"state": each["state"], "bundle": each["bundles"][0]}
            for each in table
            if each["state"] != "REMOVED"
        }

    def actors(self):
        """The process id of each that lives, by name."""
        from ray._private.state import actors

        return {each["Name"]: each["Pid"] for each in actors().values() if each["State"] == "ALIVE"}

    def devices_of_gpu_actors(self, count):
        """What actors that hold one of Ray's GPUs each would tell their nodes to use, and let them see."""
        import ray

        from kvrelay.launch.ray_cluster.resources import actor_options

        class Probe:
            def look(self):
                from kvrelay.launch.ray_cluster.process_actor import assigned_devices

                return assigned_devices("cuda", 1)[0], os.environ.get("CUDA_VISIBLE_DEVICES")

        probes = [ray.remote(Probe).options(**actor_options({"GPU": 1})).remote() for _ in range(count)]
        return ray.get([probe.look.remote() for probe in probes])


def _operate():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    operator = _Operator()
    import ray

    try:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(operator, method)(*arguments)), file=answers)
    finally:
        ray.shutdown()
        operator.cluster.shutdown()


def _run_beside(command):
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    host = {"CPU": len(os.sched_getaffinity(0)), "GPU": device_count()}
    with LoopbackRay([host], HF_HOME=models) as ray:
        return subprocess.call(command, env=ray.environment | {"KVRELAY_RAY_ADDRESS": ray.address})


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(_run_beside(sys.argv[1:]))
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "start it through LoopbackRay"
    _operate()
