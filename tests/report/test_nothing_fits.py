"""The closing words for a model that does not even load."""

import json
import re
import shlex
from pathlib import Path

import pytest

from swiftguard import frameworks
from swiftguard.core import GIB, Command, Failure, Kind, Phase, Policy, Status, Verdict
from swiftguard.report import closing
from swiftguard.report.console import Console

AT_LOAD = Verdict(Status.NO_FIT, limit=24 * GIB, failure=Failure(Kind.GPU_OOM, Phase.LOAD))
SWIFT_4 = {"ms-swift": "4.6.0", "transformers": "5.19.0"}


def write_model(folder):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", "vocab_size": 1 << 17, "hidden_size": 4096}))
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(60 * GIB)


@pytest.fixture
def closing_words(tmp_path, capsys):
    write_model(tmp_path / "model")

    def words(line, versions=SWIFT_4, launch=lambda: None):
        command = Command(tuple(shlex.split(line)), {}, str(tmp_path))
        training = frameworks.read(command, {"HOME": str(tmp_path)}, 1, versions)
        launch()
        closing.no_fit(Console(), training.job, Policy(), AT_LOAD, training.job.settings, training.loaded_size())
        return capsys.readouterr().err

    return words


@pytest.mark.parametrize(
    ("flags", "weights", "enough"),
    [
        ("", "60.00", 68),
        ("--torch_dtype float32", "120.00", 134),
        ("--tuner_type full", "60.00", 332),
        ("--quant_method bnb --quant_bits 8", "32.81", 39),
    ],
)
def test_the_figure_is_from_the_weights_as_they_are_loaded(closing_words, flags, weights, enough):
    said = closing_words(f"swift sft --model model {flags}")
    assert f"its weights take {weights} GiB, so about {enough} GiB for each device would do" in said


@pytest.mark.parametrize(
    "place",
    [
        "huggingface/hub/models--Qwen--Qwen2.5/snapshots/0a1b",
        "modelscope/hub/models/Qwen/Qwen2___5",
        "modelscope/models/Qwen--Qwen2.5/snapshots/master",
    ],
)
def test_weights_that_the_launch_downloaded_are_found(closing_words, tmp_path, place):
    said = closing_words("swift sft --model Qwen/Qwen2.5", launch=lambda: write_model(tmp_path / ".cache" / place))
    assert "its weights take 60.00 GiB" in said


def test_with_no_weights_to_be_found_the_limit_is_a_lower_bound(closing_words):
    assert "it needs at least 24.00 GiB" in closing_words("swift sft --model Qwen/Qwen2.5")


@pytest.mark.parametrize(
    ("line", "versions", "advice"),
    [
        ("swift sft --model model", SWIFT_4, "4-bit weights (--quant_method bnb --quant_bits 4), more"),
        ("swift sft --model model --quant_method bnb --quant_bits 4", SWIFT_4, "more"),
        ("swift sft --model model --tuner_type full", SWIFT_4, "LoRA (--tuner_type lora), 4-bit"),
        ("swift sft --model model --train_type full", {"ms-swift": "3.12.0"}, "LoRA (--train_type lora), 4-bit"),
        ("trl sft --model_name_or_path model", {"trl": "0.29.1"}, "LoRA (--use_peft true), 4-bit"),
        ("trl sft --model_name_or_path model --use_peft", {"trl": "0.29.1"}, "4-bit weights (--load_in_4bit true)"),
    ],
)
def test_the_advice_is_in_the_trainers_flags_and_leaves_out_what_is_in_use(closing_words, line, versions, advice):
    assert f"outside the search: {advice}" in closing_words(line, versions)


def test_the_page_that_it_names_can_be_opened(closing_words):
    page = re.search(r"what to type next is in (.*)", closing_words("swift sft --model model"))[1]
    assert "\n## Nothing fits\n" in Path(page).read_text()
