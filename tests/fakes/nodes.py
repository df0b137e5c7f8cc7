"""Simulated machines as the nodes of one job, on loopback. Each has its own cards and its own folder."""

import contextlib
import subprocess

import psutil

from tests.fakes.machine import SimulatedMachine
from tests.ports import free_ports


class SimulatedNodes:
    def __init__(self, folder, environment, count=2):
        self.machines, self.port, self.running = [], free_ports(), []
        folder.joinpath("network").mkdir()
        for place in range(count):
            folder.joinpath(f"node-{place}").mkdir()
            machine = SimulatedMachine(folder / f"node-{place}", environment)
            machine.env |= {"NNODES": str(count), "NODE_RANK": str(place), "SIMULATED_NETWORK": str(folder / "network")}
            machine.env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.port), "GLOO_SOCKET_IFNAME": "lo"}
            self.machines.append(machine)

    def __getitem__(self, place):
        return self.machines[place]

    def workload(self, **values):
        for machine in self.machines:
            machine.workload(**values)

    def share_a_folder(self):
        for machine in self.machines:
            machine.folder = self[0].folder

    def start(self, *lines):
        """One line for all nodes, or one for each."""
        self.running = []
        for machine, line in zip(self.machines, lines * (len(self.machines) // len(lines)), strict=True):
            with open(machine.state / "said", "w") as said:
                self.running.append(machine.start(line, stdout=subprocess.DEVNULL, stderr=said))
        return self.running

    def finish(self, seconds=120):
        """The exit codes. What each node said is then in `said`."""
        codes = [process.wait(seconds) for process in self.running]
        self.said = [(machine.state / "said").read_text() for machine in self.machines]
        return codes

    def guard(self, *lines):
        self.start(*lines)
        return self.finish()

    def processes(self):
        return [process for machine in self.machines for process in machine.processes()]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for process in self.running:
            process.wait()
