"""Runs a Flower app on a real SuperLink and SuperNodes. The tests use it too."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

BIN = Path(sys.executable).parent
EXAMPLE = Path(__file__).parent.parent / "examples/flower"


class Federation:
    """`spawn(host, *words, **options)` starts a process that its owner will stop. Host 0 is the server."""

    def __init__(self, spawn, home, address, coordinator, agents, node_ports):
        self._spawn, self._home = spawn, home
        host, _, port = address.rpartition(":")
        link = "--insecure", "--host", host, "--port", port, "--disable-runtime-dependency-installation"
        self._start(0, "link", "flower-superlink", *link, TREECAST_DIR=str(coordinator))
        (home / "cli").mkdir()
        (home / "cli/config.toml").write_text(f'[superlink.here]\naddress = "{address}"\ninsecure = true\n')
        deadline = time.monotonic() + 90
        while spawn(0, "curl", "-sf", "--noproxy", "*", f"{address}/health", stdout=subprocess.DEVNULL).wait():
            assert time.monotonic() < deadline, (home / "link.log").read_text()
            time.sleep(0.3)
        for node, (agent, node_port) in enumerate(zip(agents, node_ports, strict=True), 1):
            words = "--insecure", "--superlink", address, "--port", node_port, "--node-config", f"shard={node - 1}"
            self._start(node, f"node{node}", "flower-supernode", *words, TREECAST_AGENT_DIR=str(agent))

    def _environment(self, name):
        quiet = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "OPENBLAS_NUM_THREADS": "1"}
        return os.environ | quiet | {"PATH": f"{BIN}:{os.environ['PATH']}", "FLWR_HOME": str(self._home / name)}

    def _start(self, host, name, program, *words, **variables):
        with (self._home / f"{name}.log").open("w") as log:
            self._spawn(host, BIN / program, *words, env=self._environment(name) | variables, stdout=log, stderr=log)

    def run(self, app=EXAMPLE, **config):
        """The run's log."""
        overrides = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
        words = BIN / "flwr", "run", app, "here", "--stream", *(["--run-config", overrides] if config else [])
        options = {"env": self._environment("cli"), "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return self._spawn(0, *words, **options).communicate()[0]


def rounds_in(log):
    """The example's report of each round: seconds, accuracy and the norm of a layer."""
    return [
        tuple(map(float, found)) for found in re.findall(r"round \d+ at (\S+) s: accuracy (\S+), norm ([\d.]+)", log)
    ]
