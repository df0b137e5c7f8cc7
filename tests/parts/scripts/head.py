"""How often the chunked loss runs the output layer."""

import gc
import tempfile
import types
import weakref

import datasets
import peft
import torch
import torch.nn.functional as F
import transformers
import trl
from common import DEVICE, ON_A_CARD, on
from torch.utils._python_dispatch import TorchDispatchMode

from swiftguard.runtime.shared.plan import Plan
from swiftguard.runtime.step.savers import Savers
from tests.guard.plugins.families import TEXT

VOCABULARY = 257  # no other dimension has this size
WIDTH = TEXT["hidden_size"]


class Products(TorchDispatchMode):
    """The rows that pass through the output layer, in either direction, and the waits for the device."""

    def __init__(self):
        super().__init__()
        self.rows = 0
        self.waits = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        name = function.__name__.partition(".")[0]
        if name in ("mm", "addmm") and VOCABULARY in (sizes := [*args[-2].shape, args[-1].shape[1]]):
            self.rows += sizes[0] * sizes[1] * sizes[2] // (VOCABULARY * WIDTH)
        from_the_card = bool(args) and getattr(args[0], "is_cuda", False)
        is_on_the_host = not getattr(result, "is_cuda", name != "_local_scalar_dense")
        self.waits += from_the_card and (name == "nonzero" or is_on_the_host)
        return result


def with_a_head(loss, *, is_trained=False, is_labelled=True, dtype=torch.float32, **methods):
    """`loss` gets logits at 3 x 20 positions, their labels, 30 of them real, and a trainer with these methods."""
    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, VOCABULARY).to(DEVICE, dtype).requires_grad_(is_trained)
    head.get_output_embeddings = lambda: head
    template = types.SimpleNamespace(is_encoder_decoder=False, sequence_parallel_size=1)
    trainer = types.SimpleNamespace(model=head, args=types.SimpleNamespace(device=DEVICE), template=template)
    vars(trainer).update({name: types.MethodType(own, trainer) for name, own in methods.items()})
    labels = torch.randint(VOCABULARY, (3, 20)).to(DEVICE)
    head.bias.data[labels[0, 12]] = 3  # so that an accuracy is not 0
    labels[:, : 10 if is_labelled else 20] = -100
    start = torch.randn(3, 20, WIDTH).to(DEVICE, dtype)
    savers = Savers(trainer)
    found = []
    for plan in (Plan(), on("chunked_loss", chunk=7), on("chunked_loss", chunk=7)):
        head.zero_grad()
        hidden = start.clone().requires_grad_()
        with savers.patched(plan, keeps_logits=False), Products() as products:
            value = loss(head(hidden * 1), labels, trainer)
            (value * 0.3).backward()
        gradients = [own.grad.flatten() for own in (hidden, *head.parameters()) if own.requires_grad]
        found.append(torch.cat([value.detach()[None], *gradients]).float())
        left = weakref.ref(hidden)
        del hidden, value
        gc.collect(0)
        assert left() is None, "the graph is still alive"
    assert not (savers.failures or savers.chunking.needed_whole), (savers.failures, savers.chunking)
    for own in found[1:]:
        torch.testing.assert_close(own, found[0], **{"rtol": 0.02, "atol": 0.02} if dtype != torch.float32 else {})
    return products


def cross_entropy(logits, labels, _=None, **options):
    return F.cross_entropy(logits.float().view(-1, VOCABULARY), labels.view(-1), **options)


def case_only_labelled_positions_reach_the_head_once():
    def capped(logits, labels, _):
        return cross_entropy(torch.tanh(logits / 2) * 2, labels, label_smoothing=0.1)

    def weighted(logits, labels, _):
        return cross_entropy(logits, labels, reduction="none") @ torch.linspace(0, 1, 60, device=DEVICE)

    def of_nothing(logits, labels, _):
        return cross_entropy(logits, labels, reduction="sum")

    # One more row shows the logits' width and dtype.
    assert [with_a_head(loss).rows for loss in (cross_entropy, capped, weighted)] == [1 + 2 * 30] * 3
    assert with_a_head(cross_entropy, is_trained=True).rows == 1 + 3 * 30
    assert with_a_head(weighted, is_trained=True).rows == 1 + 4 * 30
    assert with_a_head(of_nothing, is_trained=True, is_labelled=False).rows == 1 + 3
    assert with_a_head(cross_entropy, is_trained=True, dtype=torch.bfloat16).waits == ON_A_CARD


def case_no_slice_is_so_thin_that_it_rounds_more_coarsely():
    """As in real models, the rows of this head share a large part, and most of the vocabulary is very unlikely."""
    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, 50_000, bias=False).to(DEVICE).requires_grad_(False)
    head.weight += 1
    head.get_output_embeddings = lambda: head
    savers = Savers(types.SimpleNamespace(model=head, args=types.SimpleNamespace(device=DEVICE)))
    start = torch.randn(9, WIDTH).to(DEVICE) * 8
    labels = torch.arange(9, device=DEVICE)

    def gradient(plan):
        hidden = start.clone().requires_grad_()
        with savers.patched(plan, keeps_logits=False):
            F.cross_entropy(head(hidden * 1), labels).backward()
        return hidden.grad

    typed = gradient(Plan())
    gaps = [float((gradient(on("chunked_loss", chunk=chunk)) - typed).norm() / typed.norm()) for chunk in (1, 8)]
    assert max(gaps) < 1e-5, gaps


def case_an_argmax_that_is_read_anywhere_is_right_everywhere():
    def with_pseudo_labels(logits, labels, _):
        return cross_entropy(logits, labels) + cross_entropy(logits, logits.argmax(-1))

    assert with_a_head(with_pseudo_labels).rows == 1 + 2 * 30 + 30 + 2 * 60


def case_any_use_of_a_noted_value_has_its_gradient():
    def loss(logits, labels, _):
        index = labels.clamp(min=0)[..., None]
        with torch.no_grad():
            logits.gather(-1, index)
        picked = logits.gather(-1, index)
        other = logits[1].log_softmax(-1).gather(-1, index[0])
        return picked.square().mean() + logits.logsumexp(-1).square().mean() + logits.mean() + other.sum()

    with_a_head(loss)
    with_a_head(loss, is_trained=True)


def case_ms_swifts_metrics_come_from_the_same_pass():
    from swift.rlhf_trainers.rlhf_mixin import RLHFTrainerMixin
    from swift.trainers.mixin import SwiftMixin

    def dpo(logits, labels, trainer):
        logps, means, mask = trainer.get_per_token_logps(logits, labels, label_pad_token_id=-100)
        return logps.sum(-1) @ logps.new_tensor([1, -2, 0.5]) / 30 + means[mask].mean().detach()

    def sft(logits, labels, trainer):
        hits = []
        metrics = {"train": {"token_acc": types.SimpleNamespace(update=hits.extend)}}
        args = types.SimpleNamespace(acc_strategy="token", device=DEVICE)
        vars(trainer).update(args=args, task_type="causal_lm", problem_type=None, custom_metrics=metrics)
        loss = cross_entropy(logits, labels.roll(-1, -1))
        trainer._compute_acc(types.SimpleNamespace(logits=logits), labels)
        assert any(hits)
        return loss + sum(hits)

    for dtype in (torch.float32, torch.bfloat16):
        assert with_a_head(dpo, dtype=dtype, get_per_token_logps=RLHFTrainerMixin.get_per_token_logps).rows == 61
    assert with_a_head(sft, _compute_acc=SwiftMixin._compute_acc).rows == 61


def case_trls_dpo_runs_it_once_each_way_and_once_for_the_reference():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | {"vocab_size": VOCABULARY}))
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(tempfile.mkdtemp(dir="."), use_cpu=not ON_A_CARD, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list([{"prompt": "w1", "chosen": " w2", "rejected": " w3"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained("tiny"),
        peft_config=peft.LoraConfig(init_lora_weights=False),
    )
    lengths = {"prompt_ids": 100, "chosen_ids": 60, "rejected_ids": 30}
    batch = trainer.data_collator([{key: torch.randint(VOCABULARY, (own,)).tolist() for key, own in lengths.items()}])
    savers = Savers(trainer)
    found = []
    for plan in (Plan(), on("chunked_loss", chunk=50), on("chunked_loss", chunk=50)):
        model.zero_grad()
        with savers.patched(plan, keeps_logits=False), Products() as products:
            trainer.compute_loss(trainer.model, {name: own.to(DEVICE) for name, own in batch.items()}).backward()
        logged = {name: own[-1] for name, own in trainer._metrics["train"].items() if name != "num_tokens"}
        found.append((logged, [own.grad for own in model.parameters() if own.requires_grad]))
    assert "entropy" in found[0][0]
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=1e-4, atol=1e-5)
    assert products.rows == 2 + 3 * 90
