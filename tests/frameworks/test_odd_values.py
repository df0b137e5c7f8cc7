"""Configs and flags that no trainer would take, or that are as large as the limits allow."""

import pytest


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
