"""Every stored log gives its labelled diagnosis, however it is encoded or cut into chunks."""

import io
import json
import random
from pathlib import Path

import pytest

from swiftguard.diagnose import Scanner, as_json, diagnose_stream

CASES = Path(__file__).parent.parent / "cases"
LABELS = {
    labels.parent / name: expected
    for labels in sorted(CASES.glob("logs*/expected.json"))
    for name, expected in json.loads(labels.read_text()).items()
}
every_log = pytest.mark.parametrize("log", LABELS, ids=lambda log: log.stem)


def diagnose(data):
    return diagnose_stream(io.BytesIO(data))


def labelled_part(data, log):
    found = as_json(diagnose(data))
    return {key: found[key] for key in LABELS[log]}


def test_every_log_has_a_label():
    assert set(CASES.glob("logs*/*.log")) == set(LABELS)


@every_log
def test_diagnosis_matches_the_label(log):
    assert labelled_part(log.read_bytes(), log) == LABELS[log]


@every_log
def test_every_failure_has_advice_and_a_short_message(log):
    failure = diagnose(log.read_bytes())
    failed = LABELS[log]["kind"] != "none"
    assert bool(failure.advice) == bool(failure.message) == failed
    assert len(failure.message) <= 300
    assert "\n" not in failure.message


@every_log
def test_chunk_boundaries_change_nothing(log):
    data = log.read_bytes()
    whole = Scanner()
    whole.feed(data)
    chance = random.Random(log.name)
    for largest in (1, 7, 100, 1000):
        scanner, at = Scanner(), 0
        while at < len(data):
            size = chance.randint(1, largest)
            scanner.feed(data[at : at + size])
            at += size
        assert (scanner.failure, scanner.step, scanner.alarm) == (whole.failure, whole.step, whole.alarm)
        scanner.finish()
        assert scanner.failure == diagnose(data)


@every_log
def test_encoding_and_line_ends_change_nothing(log):
    text = log.read_bytes().decode()
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"):
        for variant in (text, text.replace("\n", "\r\n"), text.replace("\r", "\n")):
            assert labelled_part(variant.encode(encoding, "replace"), log) == LABELS[log], encoding


@every_log
@pytest.mark.parametrize(
    "prefix",
    [
        "2025-06-11T14:07:31.402Z ",
        "\x1b[36m(RayTrainWorker pid=812, ip=10.0.0.7)\x1b[0m ",
        " 3: ",
        "node-2: ",
        "ft-1  | ",
    ],
)
def test_a_prefix_on_every_line_changes_nothing(log, prefix):
    data = b"".join(prefix.encode() + line + b"\n" for line in log.read_bytes().split(b"\n"))
    assert labelled_part(data, log) == LABELS[log]
