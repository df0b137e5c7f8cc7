"""Streamed weights against resident ones, on the emulated card. A case for tests/parts/scripts/run_cases.py each."""

import contextlib
import copy
import gc
import io
from unittest import mock

import plain_bitsandbytes  # noqa: F401  # isort: skip
import peft
import torch
import transformers
from safetensors.torch import load_file

from swiftguard.runtime.attach import streaming
from swiftguard.runtime.offload import streamers, visits, weight_store
from swiftguard.runtime.offload.streamed_tensor import StreamedTensor

DEPTH = 6
SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": DEPTH}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
TOKENS = torch.arange(24, device="cuda").view(2, 12)
LOADS = {
    "llama": (transformers.AutoModelForCausalLM, {}),
    "cast": (transformers.AutoModelForCausalLM, {"dtype": torch.bfloat16}),
    "classifier": (transformers.AutoModelForSequenceClassification, {}),
    "4-bit": (
        transformers.AutoModelForCausalLM,
        {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)},
    ),
}


def load(name="llama", device_map="cuda:0"):
    kind, options = LOADS[name]
    torch.manual_seed(0)
    return kind.from_pretrained("llama", device_map=device_map, **options)


transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, **HEADS)).save_pretrained("llama")
RESIDENT = {name: load(name) for name in LOADS}
streaming.install(transformers.modeling_utils)


def pair(name="llama", **options):
    gc.collect()
    return copy.deepcopy(RESIDENT[name]), load(name, **options)


def adapted(model, **options):
    torch.manual_seed(1)
    options = {"init_lora_weights": False, "target_modules": "all-linear", **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def step(model):
    model.zero_grad()
    loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
    loss.backward()
    return {"loss": loss, **{name: own.grad for name, own in model.named_parameters() if own.requires_grad}}


def assert_equal(found, wanted):
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if not found[name].cpu().equal(wanted[name].cpu())] == []


def matrices(model):
    return [weight.matrix for weight in model.parameters() if isinstance(weight, StreamedTensor)]


def on_the_card(model):
    return sorted({matrix.layer for matrix in matrices(model) if matrix.on_card is not None})


def case_loading_puts_no_matrix_on_the_card_or_in_memory():
    for device_map in ("cuda:0", "auto", {"": 0}):
        model = load(device_map=device_map)
        assert len(matrices(model)) == 7 * DEPTH
        assert on_the_card(model) == []
        assert all(weight_store.is_mapped(matrix.host) for matrix in matrices(model))
        assert {weight.device.type for weight in model.parameters()} == {"cuda"}


def case_a_model_that_is_loaded_on_the_host_is_streamed_when_it_moves():
    resident, streamed = pair(device_map=None)
    assert matrices(streamed) == []
    streamed = adapted(streamed).to("cuda")
    assert len(matrices(streamed)) == 7 * DEPTH
    assert_equal(step(streamed), step(adapted(resident)))


def case_a_new_head_is_initialised_as_typed():
    resident, streamed = pair("classifier")
    assert_equal(streamed.state_dict(), resident.state_dict())


def case_the_gradient_is_the_resident_one_however_layers_are_checkpointed():
    for reentrant in (None, False, True):
        resident, streamed = map(adapted, pair())
        for model in () if reentrant is None else (resident, streamed):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        for count in (DEPTH, 3, 1, 4):
            streamers.turn(count)
            assert_equal(step(streamed), step(resident))
            assert len(on_the_card(streamed)) == DEPTH - count + min(count, 2)


def case_4_bit_weights_are_streamed_copied_and_moved_back():
    resident, streamed = map(adapted, pair("4-bit"))
    assert len(matrices(streamed)) == 7 * DEPTH
    assert on_the_card(streamed) == []
    for model in (streamed.to("cuda"), copy.deepcopy(streamed)):
        assert_equal(step(model), step(resident))
        assert len(on_the_card(model)) == 2
    assert_equal(streamed.state_dict(), resident.state_dict())
    assert_equal(streamed.cpu().state_dict(), resident.state_dict())
    assert matrices(streamed) == []


def case_4_bit_weights_merge_as_resident_ones():
    resident, streamed = (adapted(model).merge_and_unload() for model in pair("4-bit"))
    assert_equal(streamed.state_dict(), resident.state_dict())


def case_each_layer_is_there_before_its_turn_and_comes_once_a_pass():
    model = adapted(pair()[1])
    model.gradient_checkpointing_enable({"use_reentrant": False})
    step(model)
    seen = []
    for layer in model.base_model.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: seen.append(on_the_card(model)))
    step(model)
    forward = [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [4, 5]]
    assert seen == [*forward, [4, 5], [3, 4], [2, 3], [1, 2], [0, 1], [0, 1]], seen


def case_the_graph_holds_no_streamed_weight():
    def held(model):
        step(model)
        before = torch.cuda.memory_allocated()
        loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
        return torch.cuda.memory_allocated() - before, loss

    resident, streamed = map(adapted, pair())
    assert held(streamed)[0] == held(resident)[0]


def case_autocast_and_inference_mode_give_the_same():
    resident, streamed = map(adapted, pair())
    with torch.inference_mode():
        assert streamed(TOKENS).logits.equal(resident(TOKENS).logits)
    with torch.autocast("cuda", torch.bfloat16):
        assert_equal(step(streamed), step(resident))


def case_adapters_that_read_or_change_their_base_give_the_same():
    for options in ({"use_dora": True}, {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}):
        with mock.patch.multiple(torch.linalg, svd=on_the_cpu(torch.linalg.svd), qr=on_the_cpu(torch.linalg.qr)):
            resident, streamed = (adapted(model, **options) for model in pair())
        assert len(matrices(streamed)) == 7 * DEPTH
        assert_equal(step(streamed), step(resident))


def on_the_cpu(function):
    """The emulator has no cuSOLVER."""
    return lambda tensor, **options: [own.cuda() for own in function(tensor.cpu(), **options)]


def case_a_merged_model_is_saved_as_the_resident_one_and_its_files_stay():
    stored = {name: own.clone() for name, own in load_file("llama/model.safetensors").items()}
    for is_safe in (False, True):
        for name, model in zip(("resident", "streamed"), map(adapted, pair()), strict=True):
            step(model)
            merged = model.merge_and_unload(safe_merge=is_safe)
            merged.save_pretrained(name)
        assert len(on_the_card(merged)) <= 2
        found, wanted = (load_file(f"{name}/model.safetensors") for name in ("streamed", "resident"))
        assert_equal(found, wanted)
        assert not found["model.layers.0.mlp.up_proj.weight"].equal(stored["model.layers.0.mlp.up_proj.weight"])
    assert_equal(load_file("llama/model.safetensors"), stored)


def case_a_copy_is_streamed_and_does_not_follow_its_original():
    resident, streamed = pair()
    twin = copy.deepcopy(streamed)
    assert len(matrices(twin)) == 7 * DEPTH
    for model in (streamed, resident):
        with torch.no_grad():
            model.model.layers[2].mlp.up_proj.weight.t()[3:5].mul_(2)
    assert_equal(streamed.state_dict(), resident.state_dict())
    assert_equal(twin.state_dict(), RESIDENT["llama"].state_dict())
    assert twin(TOKENS).logits.equal(RESIDENT["llama"](TOKENS).logits)


def case_it_can_be_cast_pickled_reloaded_and_moved_back():
    resident, streamed = (model.to(torch.float16) for model in pair())
    assert len(matrices(streamed)) == 7 * DEPTH
    assert_equal(streamed.state_dict(), resident.state_dict())
    file = io.BytesIO()
    torch.save(dict(streamed.named_parameters()), file)
    assert_equal(torch.load(io.BytesIO(file.getvalue())), dict(resident.named_parameters()))
    zeros = {name: torch.zeros_like(own) for name, own in resident.state_dict().items()}
    streamed.load_state_dict(zeros)
    assert_equal(streamed.cpu().state_dict(), zeros)
    assert matrices(streamed) == []


def case_weights_that_are_trained_go_to_the_card():
    model = pair()[1].requires_grad_(False)
    trained = model.model.layers[1].requires_grad_().mlp.up_proj.weight
    transformers.Trainer(model, transformers.TrainingArguments("out", report_to=[]))
    assert type(trained) is torch.nn.Parameter
    assert trained.equal(RESIDENT["llama"].model.layers[1].mlp.up_proj.weight)
    assert len(matrices(model)) == 7 * (DEPTH - 1)


@contextlib.contextmanager
def a_new_store():
    store = weight_store.WeightStore()
    with mock.patch.object(visits, "STORE", store), mock.patch.object(streaming, "STORE", store):
        yield store


def case_only_streamed_layers_stay_pinned():
    model = adapted(pair()[1])
    with a_new_store() as store:
        step(model)
    layer = sum(matrix.host.nbytes for matrix in matrices(model)) // DEPTH
    assert store.pinned == DEPTH * layer
    streamers.turn(2)
    assert store.pinned == 2 * layer
    assert matrices(model)[0].streamer.resident_size(2) == (DEPTH - 2) * layer
    del model
    while gc.collect():
        pass
    assert store.pinned == 0


def case_a_host_that_is_short_holds_nothing_and_the_cost_is_told():
    with mock.patch.object(weight_store, "free_for_a_rank", return_value=1 << 30), a_new_store() as store:
        resident, streamed = map(adapted, pair("cast"))
        assert_equal(step(streamed), step(resident))
        assert store.pinned == 0
        assert all(weight_store.is_mapped(matrix.host) for matrix in matrices(streamed))
        with mock.patch.object(streaming, "_warn") as warn:
            streaming.tell_the_cost(3)
        assert "several times as long" in warn.call_args[0][0]


def case_a_driver_that_pins_nothing_costs_only_time():
    resident, streamed = map(adapted, pair())
    refusing = mock.Mock(**{"cudaHostRegister.return_value": 2})
    with mock.patch("torch.cuda.cudart", return_value=refusing), a_new_store():
        assert_equal(step(streamed), step(resident))
        assert refusing.cudaHostRegister.call_count == 1
