import pytest

from swiftguard.core import Command
from swiftguard.store.secrets import Secrets
from tests.fakes.machine import Card

SECRETS = ("made-up-variable", "made-up-flag", "made-up-prefix", "made-up-login", "made-up-config")


@pytest.mark.parametrize("fault", [None, "error"])
@pytest.mark.slow
def test_no_secret_is_stored_or_said(machine, fault):
    machine.install(Card(2200))
    machine.workload(fault=fault, fault_step=5)
    machine.write("sft.yaml", "model: m\nper_device_train_batch_size: 2\nswanlab_token: made-up-config\n")
    result = machine.guard(
        "--no-rehearse WANDB_API_KEY=made-up-prefix swift sft sft.yaml --hub_token made-up-flag "
        "--dataset https://me:made-up-login@example.invalid/rows",
        env={"HF_TOKEN": "made-up-variable"},
    )
    assert result.returncode == (3 if fault else 0), result.stderr
    assert machine.events("launch")[-1]["flags"]["hub_token"] == "made-up-flag"
    texts = {str(path): path.read_text() for path in (machine.folder / ".swiftguard").rglob("*") if path.is_file()}
    texts["said"] = "\n".join(line for line in result.stderr.splitlines() if line.startswith(("swiftguard:", "  ")))
    assert [(name, secret) for name, text in texts.items() for secret in SECRETS if secret in text] == []


def test_tokens_of_a_vocabulary_are_not_secrets():
    command = Command(
        ("swift", "--eos_token", "<|im_end|>", "--max_new_tokens", "512000"), {"IMAGE_MAX_TOKEN_NUM": "9"}
    )
    assert Secrets(command, {}).strip(command) == (command, [])
