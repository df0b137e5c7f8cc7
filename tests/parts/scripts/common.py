"""What the cases share. They run on a card where there is one."""

import torch

from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.step.run import Stepper
from tests.guard.plugins.families import adapter_of, gradient, model_of

ON_A_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_A_CARD else "cpu")
ROUNDING = 1e-5  # in float32, of the whole gradient

if ON_A_CARD:  # Qwen2-VL multiplies its grid with a kernel that is compiled on the spot, which ends the emulator
    torch.Tensor.prod = lambda own, *args, **kwargs: torch.prod(own.cpu(), *args, **kwargs).to(own.device)


def stepper_of(name="llama", tuning="lora", *, lora=(), dtype=torch.float32, is_reentrant=False):
    """In bfloat16 it runs under autocast, and its adapters are in float32."""
    model = model_of(name, tuning, lora, dtype, is_reentrant)
    if ON_A_CARD and "moe" in name:
        model.set_experts_implementation("eager")  # the emulator cannot compute the grouped kind
    adapter = adapter_of(name, tuning, model=model, use_cpu=not ON_A_CARD, bf16=dtype == torch.bfloat16)
    adapter.trainer.accelerator.prepare_model(model)
    return Stepper(adapter)


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def from_typed(stepper, plan):
    typed = gradient(stepper, Plan())
    return distance(gradient(stepper, plan), typed)


def on(*names, **fields):
    return Plan(**fields).with_switches(dict.fromkeys(names, True))
