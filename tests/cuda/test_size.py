"""`swiftguard size`, with no card and no weights."""

import json
import shutil
import sys

import pytest

from examples.tiny import rig
from swiftguard.emulator import Card
from tests.emulator import hollow
from tests.emulator.workspace import command

SIZE = [sys.executable, "-m", "swiftguard", "size"]
MODEL = "qwen-1.8b"


@pytest.fixture
def workspace(cards):
    workspace = cards(80)
    workspace.write_rows("rows.jsonl", [*hollow.uneven(7, 300, 1000), 8000])
    shutil.copytree(workspace.folder / MODEL, workspace.folder / "bare", ignore=shutil.ignore_patterns("model*"))
    return workspace


def size(workspace, *argv):
    result = rig.run([*SIZE, "--json", *argv], workspace.folder, rig.environment("vision"))
    return json.loads(rig.succeeded(result).stdout)


@pytest.mark.trainer(env="vision")
def test_a_config_and_a_tokenizer_are_enough_and_nothing_is_left(workspace):
    before = set(workspace.folder.iterdir())
    answer = size(workspace, *command("bare", "rows.jsonl", 2, 1))
    assert {path.name for path in set(workspace.folder.iterdir()) - before} <= {"__pycache__"}
    assert answer["least_gib"] < answer["fast_gib"] < answer["as_typed_gib"]
    parts = answer["as_typed"]["peak_parts_gib"]
    assert parts["weights"] == pytest.approx(3.45, abs=0.05)
    assert sum(parts.values()) == pytest.approx(answer["as_typed_gib"], abs=0.05)
    assert max(parts, key=parts.get) == "logits"
    assert "activation_offload" in answer["least"]["changes"].keys() - answer["fast"]["changes"].keys()
    assert answer["least"]["host_gib"] > answer["fast"]["host_gib"] + 0.3
    assert "RTX 3060 12GB" in {*answer["fast"]["cards"]} - {*answer["as_typed"]["cards"]}


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_a_script_is_sized_and_the_least_card_trains_it(workspace):
    typed = command(MODEL, "rows.jsonl", 2, 1)
    (workspace.folder / "train.sh").write_text(f"echo starting\n{' '.join(typed)}\ntouch trained\n")
    answer = size(workspace, "bash", "train.sh")
    assert not (workspace.folder / "trained").exists()
    workspace.emulator.install(Card(round(answer["least_gib"] * 1.03 * 1024)))
    rig.succeeded(workspace.guarded("--keep", "max_length", *typed))


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_a_hubs_model_is_sized_without_its_weights(workspace):
    cache = workspace.folder / "hub"
    typed = command(
        MODEL, "rows.jsonl", 1, 1, "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--model_type", "llama"
    )
    answer = size(workspace, f"HF_HUB_CACHE={cache}", "HF_HUB_OFFLINE=0", *typed)
    assert answer["as_typed"]["peak_parts_gib"]["weights"] == pytest.approx(0.27, abs=0.02)
    assert list(cache.rglob("config.json"))
    assert sum(path.stat().st_size for path in cache.rglob("blobs/*")) < 20 << 20


@pytest.mark.extended
@pytest.mark.trainer(env="vision")
def test_a_trainer_script_that_loads_on_the_host_is_sized(workspace):
    script = ["python", rig.BUILD.with_name("train.py"), "--model_name_or_path", "bare", "--train_file", "rows.jsonl"]
    answer = size(workspace, *script, *rig.batch(2, 1), "--output_dir", "out")
    assert answer["as_typed"]["peak_parts_gib"]["optimizer"] == pytest.approx(2 * 3.42, abs=0.05)
    assert answer["fast"]["changes"]["checkpointing"]
    assert answer["as_typed"]["host_gib"] < 3
    assert not (workspace.folder / "out").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("true", "nothing to size"),
        ("swift sft --model m --use_cpu true", "it asks for the CPU"),
        ("swift sft --model m --use_liger_kernel true", "need Triton"),
        ("swift sft --model Qwen2.5-7B-AWQ", "stored quantised"),
        ("swift rlhf --rlhf_type grpo --model m", "what the model generates"),
        ("NNODES=2 NPROC_PER_NODE=8 swift sft --model m", "only one node"),
        ("swift sft --model m", "has no CUDA build of torch"),
    ],
)
@pytest.mark.trainer(env="swift4")
def test_what_cannot_be_sized_is_refused_before_a_launch(tmp_path, line, cause):
    result = rig.run([*SIZE, *line.split()], tmp_path, rig.environment("swift4"))
    assert result.returncode == 125
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1
