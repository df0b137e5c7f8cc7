import pytest

from swiftguard.core import Command
from swiftguard.run.placement import placed
from swiftguard.run.request import Placement


def variables_on(tmp_path, gpus, inherited):
    command = Command(("swift", "sft", "--model", "m", "--dataset", "d"), cwd=str(tmp_path))
    placement = Placement(",".join(map(str, range(gpus))), gpus, None, str(tmp_path / "side"))
    command, environ, _ = placed(command, {"PATH": "/bin", **inherited}, placement)
    return {**environ, **command.env}


@pytest.mark.parametrize(("name", "value"), [("DS_ACCELERATOR", "cpu"), ("ACCELERATE_USE_CPU", "True")])
def test_an_inherited_choice_of_the_cpu_yields_to_a_gpu_target_only(tmp_path, name, value):
    assert name not in variables_on(tmp_path, 1, {name: value})
    assert variables_on(tmp_path, 0, {name: value})[name] == value


def test_other_inherited_values_stay_but_for_the_devices(tmp_path):
    variables = variables_on(tmp_path, 2, {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": "5"})
    assert (variables["DS_ACCELERATOR"], variables["CUDA_VISIBLE_DEVICES"]) == ("cuda", "0,1")


@pytest.mark.parametrize(
    ("words", "gpus", "left_out"),
    [
        ("swift sft --deepspeed zero2", 0, ("DeepSpeed",)),
        ("swift sft --fsdp fsdp2", 0, ("FSDP",)),
        ("swift sft --deepspeed zero2", 1, ()),
        ("env DS_ACCELERATOR=cpu swift sft --deepspeed zero2", 0, ()),
        ("swift sft", 0, ()),
    ],
)
def test_what_a_target_leaves_out_is_named(tmp_path, words, gpus, left_out):
    placement = Placement("0" if gpus else "", gpus, None, str(tmp_path / "side"))
    assert placed(Command(tuple(words.split()), cwd=str(tmp_path)), {}, placement).left_out == left_out
