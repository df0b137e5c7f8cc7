"""Journals and results to make pages of."""

import json
from dataclasses import replace

from swiftguard.core import (
    GIB,
    Command,
    DataLoss,
    Failure,
    Job,
    Kind,
    MeasureRequest,
    Mode,
    Outcome,
    Policy,
    Status,
    Trial,
    Verdict,
)
from swiftguard.runtime.shared.codec import encode
from swiftguard.runtime.shared.knobs import Settings
from swiftguard.runtime.shared.protocol import Measure, Parts, Row, Split, Survey
from swiftguard.store import recipe
from swiftguard.store.runs import StateFolder
from swiftguard.store.secrets import Secrets

MARKUP = "<img src=x onerror=document.title='run'></pre><script>document.title='run'</script>"
TYPED = Settings(batch_size=4, max_length=8192)
JOB = Job(Command(("swift", "sft", "--system", MARKUP)), "ms-swift", TYPED)
HARDWARE = [{"name": "NVIDIA L4", "memory": 24 * GIB}]
LIMIT = 22 * GIB
OOM = Failure(Kind.GPU_OOM)
PARTS = Parts(weights=14 * GIB, logits=3 * GIB, activations=2 * GIB)


def write_run(folder, outcomes, verdict=None, exit_code=None):
    journal = StateFolder(folder).new_journal("key")
    journal.append("start", job=encode(JOB), policy=encode(Policy(train=False)), hardware=HARDWARE, date="2026-01-02")
    for outcome in outcomes:
        journal.append("outcome", outcome=encode(outcome))
    if verdict:
        secrets = Secrets(JOB.command, {})
        fits = verdict.status is Status.FITS
        path = folder / "r.yaml"
        document = recipe.compose(JOB, TYPED, verdict, JOB.command, [], HARDWARE, secrets, path) if fits else None
        journal.append("verdict", verdict=encode(verdict), recipe=document)
    if exit_code is not None:
        journal.append("end", exit_code=exit_code)
    journal.close()
    return journal.path.parent


def rehearsed(folder):
    rows = (Row(0, 8000), *(Row(n, 2000 - 100 * n, count=n * n) for n in range(1, 18)))
    survey = Survey(Split(sum(row.count for row in rows), {}, rows, ()), None, PARTS)
    chosen = replace(TYPED.with_batch(1), max_length=1900)

    def measurement(mode, settings, length, peak):
        batch = (Row(0, length),)
        trial = Trial(mode, settings, work=MeasureRequest(TYPED, (batch,)))
        measures = (Measure(batch, False, (peak,), (0,), (0,), 1),) if peak else ()
        return Outcome(trial, 1, None if peak else OOM, seconds=2, peak=peak, limit=LIMIT, measures=measures)

    outcomes = [
        Outcome(Trial(Mode.SURVEY, TYPED), 1, seconds=40, survey=survey, timeline=((1, GIB), (39, 14 * GIB))),
        measurement(Mode.MEASUREMENT, TYPED, 500, 15 * GIB),
        measurement(Mode.CONFIRM, chosen, 1900, 19 * GIB),
        measurement(Mode.CONFIRM, TYPED.with_batch(1), 8000, None),
    ]
    loss = DataLoss(1, survey.train.size, "dropped")
    return write_run(folder, outcomes, Verdict(Status.FITS, chosen, "worst-case", 19 * GIB, LIMIT, PARTS, loss), 0)


def short_trial(launch, batch, failure=None):
    trial = Trial(Mode.SHORT, TYPED.with_batch(batch))
    return Outcome(trial, launch, failure, seconds=30, peak=18 * GIB, limit=LIMIT, timeline=((1, GIB), (20, 18 * GIB)))


def bisected(folder):
    verdict = Verdict(Status.FITS, TYPED.with_batch(2), "first-steps", 18 * GIB, LIMIT)
    return write_run(folder, [short_trial(1, 4, OOM), short_trial(2, 2)], verdict, 0)


def hopeless(folder):
    verdict = Verdict(Status.NO_FIT, limit=LIMIT, failure=OOM)
    return write_run(folder, [short_trial(1, 4, OOM), short_trial(2, 1, OOM)], verdict, 123)


def failed(folder):
    failure = Failure(Kind.OTHER_ERROR, message=MARKUP)
    run = write_run(folder, [short_trial(1, 4, failure)], Verdict(Status.FAILED, failure=failure), 1)
    (run / "launch-1.log").write_bytes(f"\x1b[31mValueError: {MARKUP}".encode() + b"\xff\n")
    return run


def unfinished(folder):
    return write_run(folder, [])


def night(folder):
    fits = {"settings": encode(TYPED.with_batch(2)), "original": encode(TYPED), "command": list(JOB.command.argv)}
    fits |= {"status": "fits", "peak_bytes": 18 * GIB, "limit_bytes": LIMIT, "versions": {"torch": "2.9"}}
    past = [
        {"date": "2025-12-30", "status": "fits", "peak_bytes": 12 * GIB, "seconds_per_step": 3, "node": "3f" * 28},
        {"date": "2025-12-31", "status": "error", "node": MARKUP},
        {"date": "2026-01-01", "status": "fits", "peak_bytes": 17 * GIB, "seconds_per_step": 2},
    ]
    recipe = folder / "recipes" / "a: #1?--l4.yaml"
    recipe.parent.mkdir()
    recipe.write_text("format: 2")
    steady = {"history": past, "seconds_per_step": 1.5, "node": "gpu7", "recipe": f"/moved/recipes/{recipe.name}"}
    results = [
        {"job": "steady", "target": "l4", **fits, **steady},
        {"job": "steady", "target": "a100x2", **fits, "change": "versions moved: torch 2.8 → 2.9"},
        {"job": MARKUP, "target": "l4", "status": "error", "message": MARKUP, "log_tail": MARKUP, "change": "new"},
        {"job": MARKUP, "target": "a100x2", "status": "unschedulable"},
        {"job": "worse", "target": "l4", "status": "does_not_fit", "change": "no longer fits", "regressed": True},
        {"job": "worse", "target": "a100x2", **fits},
    ]
    (folder / "results.json").write_text(json.dumps({"format": 1, "date": "2026-01-02", "results": results}))
    return folder
