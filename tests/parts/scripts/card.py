"""The parts that need a card. Liger is the stand-in of the folder `liger`."""

import contextlib
from unittest import mock

import liger_kernel
import torch
from common import ROUNDING, distance, from_typed, on, stepper_of
from torch.utils._python_dispatch import TorchDispatchMode

from swiftguard.runtime.offload import host_memory
from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.step import fused_layers
from swiftguard.runtime.step.mirrored import Mirrored, mirror
from tests.guard.plugins.families import examine, gradient

FUSED = on("fused_layers")
OFFLOAD = on("activation_offload")


def case_layers_are_known_by_what_they_compute():
    def kinds_in(model):
        found = [getattr(fused, "func", fused).__name__ for _, _, fused in fused_layers._recognised(model)]
        return [found.count(name) for name in ("_normed", "_gated", "_rotated")]

    models = {name: stepper_of(name).trainer.model for name in ("llama", "gemma2", "cohere", "phi3", "qwen3_5")}
    found = {name: kinds_in(model) for name, model in models.items()}
    # Cohere's norm takes off the mean and it rotates neighbours, Phi-3 has one matrix for two, and a norm has a gate.
    wanted = {"llama": [5, 2, 1], "gemma2": [9, 2, 1], "cohere": [0, 2, 0], "phi3": [5, 0, 1], "qwen3_5": [7, 2, 1]}
    assert found == wanted, found
    first, second = (layer.mlp for layer in models["llama"].get_base_model().model.layers)
    first.act_fn = torch.nn.GELU()
    second.act_fn = torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-50, 50))
    assert kinds_in(models["llama"]) == [5, 0, 1]


def with_a_fault(kind):
    return mock.patch.object(liger_kernel, "fault", kind)


def case_every_kernel_runs():
    stepper = stepper_of()
    with stepper.savers.patched(FUSED, keeps_logits=False), torch.no_grad():
        liger_kernel.calls.clear()
        stepper.trainer.model(input_ids=torch.ones(1, 8, dtype=torch.long, device="cuda"))
    assert liger_kernel.calls == {"norm": 5, "gate": 2, "rotary": 2}


def case_the_check_refuses_a_wrong_kernel_and_nothing_else():
    with with_a_fault("wrong"):
        found = examine(stepper_of().adapter, {"fused_layers": True, "lean_adapters": True})
    assert "changes this model's gradient" in found["fused_layers"]
    assert found["lean_adapters"] < ROUNDING


def case_a_kernel_that_does_not_compile_gives_the_typed_step():
    for direction in ("forward", "backward"):
        stepper = stepper_of()
        with with_a_fault(direction):
            assert from_typed(stepper, FUSED) == 0
        assert "does not compile" in stepper.savers.failures["fused_layers"]


def case_after_a_late_error_in_the_backward_pass_a_redo_is_typed():
    stepper = stepper_of()
    gradient(stepper, FUSED)
    redoes = []
    with with_a_fault("backward"):
        try:
            gradient(stepper, FUSED)
        except RuntimeError as error:
            redoes = [stepper.savers.stand_aside(FUSED, error) for _ in range(2)]
        assert redoes == [True, False]
        stepper.trainer.prediction_step = lambda *_, **__: (torch.ones((), device="cuda"), None, None)
        assert from_typed(stepper, FUSED) == 0


class Travels(TorchDispatchMode):
    """The copies between card and host."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
            on_host = args[1] if args[0].is_cuda else args[0]
            is_aside = torch.cuda.current_stream() != torch.cuda.default_stream()
            overlaps = on_host.is_pinned() and is_aside and args[2:] == (True,)
            self.events.append(("fetch" if args[0].is_cuda else "send") + " and wait" * (not overlaps))
        return function(*args, **kwargs or {})


def travels(stepper):
    """Among the numbers of the layers, as they run."""
    typed = gradient(stepper, Plan())
    with Travels() as seen, contextlib.ExitStack() as undo:
        for number, layer in enumerate(stepper.trainer.model.get_base_model().model.layers):
            undo.enter_context(
                layer.input_layernorm.register_forward_hook(
                    lambda own, *_, at=number: seen.events.extend([at] * own.training)
                )
            )
        assert distance(gradient(stepper, OFFLOAD), typed) == 0
    return seen.events


def case_offloaded_inputs_travel_while_a_layer_computes():
    for is_reentrant in (False, True):
        assert travels(stepper_of(is_reentrant=is_reentrant)) == ["send", 0, "send", 1, "fetch", 1, 0]


def case_an_input_may_take_several_blocks():
    with mock.patch.object(host_memory, "_BLOCK", 4096):  # of its 10,240 bytes
        assert travels(stepper_of()).count("fetch") == 3


def case_what_the_host_has_no_room_for_stays_on_the_card():
    stepper = stepper_of()
    with mock.patch.object(host_memory, "free_memory", return_value=15_000):
        for _ in range(3):
            assert travels(stepper) == ["send", 0, 1, 1, "fetch", 0]


def case_what_an_earlier_step_has_pinned_is_used_again():
    stepper = stepper_of()
    for free in (30_000, 30_000 - 2 * 10_240):
        with mock.patch.object(host_memory, "free_memory", return_value=free):
            assert travels(stepper).count("send") == 2


def case_memory_that_cannot_be_pinned_is_still_used():
    def empty(*args, usual=torch.empty, **kwargs):
        if kwargs.get("pin_memory"):
            raise RuntimeError("CUDA error: out of memory")
        return usual(*args, **kwargs)

    with mock.patch.object(torch, "empty", empty):
        assert travels(stepper_of()) == ["send and wait", 0, "send and wait", 1, "fetch and wait", 1, 0]


def case_an_error_in_the_offload_gives_the_typed_step():
    stepper = stepper_of()
    with mock.patch.object(torch.cuda, "Stream", side_effect=RuntimeError("no stream")):
        assert from_typed(stepper, OFFLOAD) == 0
    assert "no stream" in stepper.savers.failures["activation_offload"]


def case_the_offload_frees_the_card():
    def kept(plan):
        with stepper.savers.patched(plan, keeps_logits=False):
            before = torch.cuda.memory_allocated()
            output = stepper.trainer.model.train().get_base_model().model(input_ids=ids)
            size = torch.cuda.memory_allocated() - before
            output[0].sum().backward()
        return size

    for is_reentrant in (False, True):
        stepper = stepper_of(is_reentrant=is_reentrant)
        ids = torch.ones(4, 64, dtype=torch.long, device="cuda")
        stepper.trainer.model.disable_input_require_grads()  # whose leaf would keep the first layer's input
        stepper.trainer.model.get_input_embeddings().requires_grad_()
        kept(Plan())  # cuBLAS takes its workspace
        assert kept(Plan()) - kept(OFFLOAD) == ids.numel() * 32 * 4  # all layers' inputs but the last


def mirrored_labels():
    collated = {"labels": torch.tensor([[-100, -100, 5, 6], [-100, 7, 8, -100]])}
    sent = {"labels": collated["labels"].cuda()}
    mirror(sent, collated)
    return sent["labels"]


def case_labels_are_read_without_a_wait():
    labels = mirrored_labels()
    torch.cuda.set_sync_debug_mode("error")
    try:
        first = (labels.to("cuda") != -100).int().argmax(-1).min().item()
        shifted = torch.nn.functional.pad(labels[:, first:], (0, 1), value=-100)[..., 1:].contiguous().view(-1)
        on_host = shifted.cpu()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert on_host.tolist() == [5, 6, -100, 8, -100, -100]
    assert shifted.plain.tolist() == on_host.tolist()


def case_labels_that_change_are_read_from_the_card():
    labels = mirrored_labels()
    tail = labels[:, 2:]
    labels.cpu().zero_()
    assert tail.tolist() == [[5, 6], [8, -100]]
    labels[labels == 5] = 9
    assert tail.tolist() == [[9, 6], [8, -100]]
    assert not isinstance(tail.view(2, 2), Mirrored)
    assert type(mirrored_labels().sum()) is torch.Tensor
