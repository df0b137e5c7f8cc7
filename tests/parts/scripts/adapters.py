"""`lean_adapters`, in one layer."""

import torch
from common import DEVICE, distance, on, stepper_of
from torch.utils._python_dispatch import TorchDispatchMode

from swiftguard.runtime.shared.plan import Plan


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.to_float32 = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.to_float32 += "_to_copy" in function.__name__ and result.dtype == torch.float32 and result.numel() == 6400
        return result


def through_an_adapter(stepper, plan, dtype=torch.float32, *, autocast=False):
    layer = stepper.trainer.model.get_base_model().model.layers[0].mlp.down_proj.train()
    layer.base_layer.to(dtype)
    torch.manual_seed(1)
    inputs = torch.randn(4, 25, 64).to(DEVICE, dtype).requires_grad_()
    stepper.savers.used.clear()
    with stepper.savers.patched(plan, keeps_logits=False), Casts() as casts:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            result = layer(inputs)
        trained = [own for own in (inputs, *layer.parameters()) if own.requires_grad]
        found = torch.autograd.grad(result.float().square().sum(), trained, materialize_grads=True)
    return [own.detach().float() for own in (result, *found, torch.rand(3, device=DEVICE))], casts.to_float32


def case_no_input_is_copied_to_float32():
    stepper = stepper_of(lora={"lora_alpha": 24, "use_rslora": True})
    typed, casts = through_an_adapter(stepper, Plan(), torch.bfloat16, autocast=True)
    lean, lean_casts = through_an_adapter(stepper, on("lean_adapters"), torch.bfloat16, autocast=True)
    assert casts > 0
    assert lean_casts == 0
    assert max(map(distance, lean, typed)) < 0.02


def case_dropout_is_kept():
    """The CPU, which the emulator computes on too, draws the same mask for any dtype."""
    stepper = stepper_of(lora={"lora_dropout": 0.3, "lora_alpha": 24})
    for dtype, bound in ((torch.float32, 1e-6), (torch.bfloat16, 0.02)):
        plans = Plan(), on("lean_adapters")
        typed, lean = (through_an_adapter(stepper, own, dtype, autocast=dtype == torch.bfloat16)[0] for own in plans)
        assert stepper.savers.used == {"lean_adapters"}
        assert max(map(distance, lean, typed)) < bound


def case_any_other_kind_is_left_as_typed():
    def second_adapter(model):
        model.add_adapter("other", model.peft_config["default"])
        model.base_model.set_adapter(["default", "other"])

    def hook(model):
        layer = model.get_base_model().model.layers[0].mlp.down_proj
        layer.lora_B["default"].register_forward_hook(lambda _, inputs, output: output * 2)

    for lora, change, dtype in (
        ({"use_dora": True}, id, torch.float32),
        ({"lora_bias": True}, id, torch.float32),
        ({}, second_adapter, torch.float32),
        ({}, hook, torch.float32),
        ({}, lambda model: model.merge_adapter(), torch.float32),
        ({}, lambda model: model.base_model.disable_adapter_layers(), torch.float32),
        ({}, id, torch.bfloat16),  # with no autocast
    ):
        stepper = stepper_of(lora=lora)
        change(stepper.trainer.model)
        typed, lean = (through_an_adapter(stepper, plan, dtype)[0] for plan in (Plan(), on("lean_adapters")))
        assert not stepper.savers.used
        assert all(map(torch.equal, typed, lean))
