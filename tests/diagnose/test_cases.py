"""Every stored log gives its labelled diagnosis, however it is encoded or cut into chunks."""

import bz2
import gzip
import io
import json
import lzma
import random
import re
from pathlib import Path

import pytest

from swiftguard.core import Kind, UserError
from swiftguard.diagnose import Scanner, as_json, diagnose_stream
from swiftguard.diagnose.formats import printed_output

CASES = Path(__file__).parent.parent / "cases"
LABELS = {
    labels.parent / name: expected
    for labels in sorted(CASES.glob("logs*/expected.json"))
    for name, expected in json.loads(labels.read_text()).items()
}
TEXTS = json.loads((CASES / "logs" / "expected-text.json").read_text())
every_log = pytest.mark.parametrize("log", LABELS, ids=lambda log: log.stem)


def diagnose(data):
    return diagnose_stream(io.BytesIO(data))


def as_printed(log):
    """One of the logs is stored as Docker's JSON lines."""
    return b"".join(printed_output(io.BytesIO(log.read_bytes())))


def labelled_part(data, log):
    found = as_json(diagnose(data))
    return {key: found[key] for key in LABELS[log]}


def test_every_log_has_a_label():
    assert set(CASES.glob("logs*/*.log")) == set(LABELS)


@every_log
def test_diagnosis_matches_the_label(log):
    assert labelled_part(log.read_bytes(), log) == LABELS[log]


@pytest.mark.parametrize("name", TEXTS)
def test_advice_matches_the_label(name):
    advice = diagnose((CASES / "logs" / name).read_bytes()).advice
    assert re.search(TEXTS[name]["must_match"], advice)
    assert not re.search(TEXTS[name]["must_not_match"], advice)


@every_log
def test_every_failure_has_advice_and_a_short_message(log):
    failure = diagnose(log.read_bytes())
    failed = LABELS[log]["kind"] != "none"
    assert bool(failure.advice) == bool(failure.message) == failed
    assert len(failure.message) <= 300
    assert "\n" not in failure.message


@pytest.mark.slow
@every_log
def test_chunk_boundaries_change_nothing(log):
    data = as_printed(log)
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


@pytest.mark.slow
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
    data = b"".join(prefix.encode() + line + b"\n" for line in as_printed(log).split(b"\n"))
    assert labelled_part(data, log) == LABELS[log]


def as_json_lines(text, key):
    lines = text.split("\n")
    return "".join(
        json.dumps({key: line + "\n" * (key == "log"), "stream": "stderr"}) + "\n" for line in lines
    ).encode()


def as_notebook(*outputs, source=""):
    cells = [{"cell_type": "markdown", "source": []}, {"cell_type": "code", "source": [source], "outputs": outputs}]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=1).encode()


@pytest.mark.slow
@every_log
def test_compression_and_json_around_a_log_change_nothing(log):
    data = as_printed(log)
    text = data.decode()
    forms = {
        "gzip": gzip.compress(data[:99]) + gzip.compress(data[99:]),
        "gzip, cut short": gzip.compress(data)[:-8],
        "bzip2": bz2.compress(text.encode("utf-16")),
        "xz": lzma.compress(data, preset=0),
        "docker": gzip.compress(as_json_lines(text, "log")),
        "journald": as_json_lines(text, "MESSAGE"),
        "rsyslog": b"#033[0m\n" + data.replace(b"\r", b"#015").replace(b"\x1b", b"#033"),
        "docker, with CR": as_json_lines(text, "log").replace(b"\n", b"\r"),
        "export": json.dumps({"events": [{"message": line} for line in text.split("\n")]}, indent=1).encode(),
        "notebook": as_notebook({"output_type": "stream", "text": text.splitlines(keepends=True)}),
        "notebook's error": as_notebook({"output_type": "error", "traceback": text.split("\n")}),
    }
    assert {name: labelled_part(form, log) for name, form in forms.items()} == dict.fromkeys(forms, LABELS[log])


def test_the_source_of_a_notebook_is_no_output():
    assert diagnose(as_notebook(source="\nRuntimeError: CUDA out of memory.\n")).kind is Kind.NONE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("shift", range(3))
def test_the_encoding_of_a_long_log_is_found_wherever_its_head_ends(encoding, shift):
    text = " " * shift + "[INFO] 正在加载数据集，请稍候\n" * 40_000 + "train.sh: 行 3: 4242 已杀死\n"
    assert diagnose(text.encode(encoding)).message == "train.sh: 行 3: 4242 已杀死"


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"\x28\xb5\x2f\xfd....", "zstdcat"), (gzip.compress(b"")[:10] + b"?" * 20, "damaged")],
    ids=["zstd", "gzip"],
)
def test_a_log_that_cannot_be_unpacked_is_not_called_free_of_failure(data, said):
    with pytest.raises(UserError, match=said):
        diagnose(data)


@every_log
@pytest.mark.parametrize("start", [b"caf\xe9s\n", b"\xff\n", bytes(300) + b"\n"], ids=["latin-1", "binary", "hole"])
def test_stray_bytes_do_not_make_it_another_encoding(log, start):
    assert labelled_part(start + log.read_bytes(), log) == LABELS[log]
