"""Running the cases of scripts/forks.py, and reading what they leave. The benchmark of seeded OOMs shares it."""

import json
from dataclasses import dataclass
from pathlib import Path

from examples.tiny import rig

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Run:
    folder: Path

    def events(self, key):
        lines = self.folder.joinpath("events.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if key in event]

    @property
    def launches(self):
        """None if it never ended well."""
        return json.loads(self.folder.joinpath("result.json").read_text())["launches"]

    @property
    def weights(self):
        """A digest for each step and rank."""
        return {(event["step"], event["rank"]): event["weights"] for event in self.events("step")}

    @property
    def steps(self):
        """As often as each was taken."""
        return [event["step"] for event in self.events("step") if event["rank"] == 0]

    @property
    def numbers(self):
        logs = [event for event in self.events("logged") if event["rank"] == 0]
        return {(event["logged"], name): value for event in logs for name, value in event["numbers"].items()}

    @property
    def losses(self):
        return {key: value for key, value in self.numbers.items() if key[1] in ("loss", "eval_loss", "grad_norm")}

    @property
    def said(self):
        return "\n".join(event["said"] for event in self.events("said"))

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("log-*")))


def run(folder, cases, *layers):
    """Each case's `Run`, by name. `layers` are folders that come first on PYTHONPATH."""
    Path(folder, "cases.json").write_text(json.dumps(cases))
    env = rig.environment("swift4") | {"PYTHONPATH": ":".join(map(str, (*layers, ROOT)))}
    rig.succeeded(rig.run(["python3", ROOT / "tests/sharded/scripts/forks.py", "cases.json"], folder, env))
    return {case["name"]: Run(Path(folder, case["name"])) for case in cases}
