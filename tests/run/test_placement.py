import pytest

from swiftguard.core import Command
from swiftguard.run.placement import placed
from swiftguard.run.request import Placement


def variables_on(tmp_path, gpus, inherited):
    command = Command(("swift", "sft", "--model", "m", "--dataset", "d"), cwd=str(tmp_path))
    placement = Placement(",".join(map(str, range(gpus))), gpus, None, str(tmp_path / "side"))
    command, environ = placed(command, {"PATH": "/bin", **inherited}, placement)
    return {**environ, **command.env}


@pytest.mark.parametrize(("name", "value"), [("DS_ACCELERATOR", "cpu"), ("ACCELERATE_USE_CPU", "True")])
def test_an_inherited_choice_of_the_cpu_yields_to_a_gpu_target_only(tmp_path, name, value):
    assert name not in variables_on(tmp_path, 1, {name: value})
    assert variables_on(tmp_path, 0, {name: value})[name] == value


def test_other_inherited_values_stay_but_for_the_devices(tmp_path):
    variables = variables_on(tmp_path, 2, {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": "5"})
    assert (variables["DS_ACCELERATOR"], variables["CUDA_VISIBLE_DEVICES"]) == ("cuda", "0,1")
