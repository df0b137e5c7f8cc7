"""A team's folder with a stand-in trainer, on a machine with no network but loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import yaml

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
UNSHARE = ["unshare", "-rn"]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def can_unshare():
    try:
        return subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


class Network:
    """Where the system forbids a namespace, the variables alone keep Ray on loopback."""

    def __init__(self):
        self.is_isolated = can_unshare()
        self._home = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("{}")
        self.ray_variables = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "disabled",
            "RAY_worker_niceness": "0",
            "RAY_TMPDIR": self._home.name,
            "HOME": self._home.name,
            "PYTHONPATH": str(REPOSITORY),
        }
        script = [sys.executable, "-m", "tests.cluster.ray_nodes"]
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        self._holder = subprocess.Popen(
            [*UNSHARE, *script, "--raise-loopback"] if self.is_isolated else script,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=inherited | self.ray_variables,
        )
        self.address = json.loads(self._holder.stdout.readline())
        entering = ["nsenter", "--target", str(self._holder.pid), "--user", "--net", "--preserve-credentials"]
        self.prefix = entering if self.is_isolated else []

    def add_node(self, name, **options):
        self._order("add", name, options)

    def kill_node(self, name):
        self._order("kill", name, {})

    def _order(self, *order):
        print(json.dumps(order), file=self._holder.stdin, flush=True)
        self.address = json.loads(self._holder.stdout.readline())

    def attempts_to_leave(self):
        """The kernel counts every connection and packet that it had no route for."""
        names, values = Path(f"/proc/{self._holder.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def close(self):
        self._holder.communicate(timeout=60)
        self._home.cleanup()


class Team:
    def __init__(self, folder, network=None, env=None):
        self.folder, self.network = Path(folder), network
        self.output = self.folder / "nightly"
        inherited = env or {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
        self.env = {name: value for name, value in inherited.items() if not name.startswith(("RAY_", "SWIFTGUARD_"))}
        self.drivers = []

    def job(self, name, batch=8, words=(), **behaviour):
        program = self.folder / "swift"
        if not program.exists():
            program.write_text(f"#!{sys.executable}\n{(HERE / 'stand_in.py').read_text()}")
            program.chmod(0o755)
        (self.folder / f"{name}.json").write_text(json.dumps(behaviour))
        flags = ["--per_device_train_batch_size", str(batch), "--gradient_accumulation_steps", "1", *words]
        return {"name": name, "command": ["./swift", "sft", "--model", "m", "--dataset", f"{name}.json", *flags]}

    def plan(self, jobs, targets, **others):
        text = yaml.safe_dump({"format": 1, **others, "targets": targets, "jobs": jobs})
        (self.folder / "plan.yaml").write_text(text)

    def start(self, *options):
        network, env = self.network, self.env
        if network.address:
            env = env | network.ray_variables | {"RAY_ADDRESS": network.address}
        argv = [*network.prefix, sys.executable, "-m", "swiftguard", "nightly", *options, self.folder / "plan.yaml"]
        self.drivers.append(subprocess.Popen(argv, env=env, cwd=REPOSITORY, stderr=subprocess.PIPE, text=True))
        return self.drivers[-1]

    def finish(self, driver):
        """The exit code, and the results by job and target."""
        self.said = driver.communicate()[1]
        print(self.said)
        entries = json.loads((self.output / "results.json").read_text())["results"]
        results = {(entry["job"], entry["target"]): entry for entry in entries}
        assert len(results) == len(entries)
        return driver.returncode, results

    def night(self, *options):
        return self.finish(self.start(*options))

    def events(self, event, job=None):
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [e for e in map(json.loads, lines) if e["event"] == event and job in (None, e["job"])]

    def close(self):
        for driver in self.drivers:
            driver.kill()
            driver.wait()
            driver.stderr.close()
