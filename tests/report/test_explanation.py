from swiftguard.core import Command, Policy
from swiftguard.frameworks import read
from swiftguard.report.explanation import explain

SCRIPT = """from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(per_device_train_batch_size=4, gradient_accumulation_steps=2)
trainer = Trainer(args=arguments)
trainer.train()
trainer.evaluate()
"""


def test_no_size_is_assumed_for_a_script_that_sets_its_own(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = read(Command(("python", "train.py"), cwd=str(tmp_path)), {}, 1).job
    tries = [step for step in explain(job, Policy())["would_try"] if "batch" in step]
    assert sorted(tries) == [
        "a smaller batch than the script sets, at the same effective batch",
        "a smaller eval batch than the script sets",
    ]
