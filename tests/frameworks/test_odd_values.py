"""Configs and flags that no trainer would take, or that are as large as the limits allow."""

import time

import pytest

from swiftguard.core import Policy, UserError
from swiftguard.report.explanation import explain


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("per_device_train_batch_size: [4, 8]", "per_device_train_batch_size in c.yaml is '4 8'"),
        ("gradient_checkpointing: [true, false]", "gradient_checkpointing in c.yaml is 'True False'"),
        ("label_smoothing_factor: [0, 0.1]", "label_smoothing_factor in c.yaml is '0 0.1'"),
    ],
)
def test_a_list_is_not_read_as_its_first_value(work, line, said):
    work.write("c.yaml", f"model: m\n{line}\n")
    assert said in work.job("swift sft c.yaml").unsearchable


def test_two_numbers_after_a_flag_are_not_read_as_the_first(work):
    assert "is '4 8'" in work.job("swift sft --per_device_train_batch_size 4 8").unsearchable


def test_a_scripts_own_word_may_follow_a_number(work):
    work.write("t.py", "from transformers import HfArgumentParser, Trainer")
    assert work.job("python t.py --per_device_train_batch_size 4 rows.jsonl").settings.batch_size == 4


def test_a_script_may_have_a_config_in_capitals(work):
    work.write("t.py", "from transformers import HfArgumentParser, Trainer")
    work.write("c.YAML", "per_device_train_batch_size: 4\n")
    assert work.job("python t.py c.YAML").settings.batch_size == 4


def test_ms_swift_is_known_to_refuse_a_config_in_capitals(work):
    work.write("c.YAML", "model: m\n")
    assert "does not take c.YAML as its config" in work.job("swift sft c.YAML").unsearchable


@pytest.mark.parametrize("line", ["swift sft c.yaml", "trl sft --config c.yaml", "llamafactory-cli train c.yaml"])
def test_a_config_of_many_keys_is_read_quickly(work, line):
    work.write("c.yaml", "".join(f"data-{number}: {number}\n" for number in range(3000)))
    started = time.process_time()
    work.job(line)
    assert time.process_time() - started < 3


def test_aliases_cannot_multiply_a_long_text(work):
    work.write("c.yaml", f"system: &a {'x' * 100_000}\ndataset: [{'*a, ' * 50}]\n")
    with pytest.raises(UserError, match="over 4 MiB of text, with its aliases expanded"):
        work.job("swift sft c.yaml")


@pytest.mark.parametrize(
    "flag", ["per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"]
)
def test_a_count_of_twenty_digits_is_named_and_not_searched(work, flag):
    job = work.job(f"swift sft --model m --{flag} {'9' * 20}")
    assert f"over 1,000,000, from --{flag}" in job.unsearchable
    assert explain(job, Policy())["search"] == "run once"
    assert job.settings.rows_per_step < 100
