"""Cases for in_process.py: losses, models and data of many kinds, with transformers' own Trainer."""

import collections
import functools
import itertools
import random

import common
import losses
import torch
import torch.nn.functional as F
import transformers as hf
from transformers import Trainer

CASES = {}
WHOLE = 8  # rows in a typed batch


def case(function=None, **variants):
    """With keywords, there is a case for each, whose value is passed to the function."""
    if function is None:
        return lambda own: CASES.update({name: functools.partial(own, value) for name, value in variants.items()})
    CASES[function.__name__] = function
    return function


def arguments(kind=hf.TrainingArguments, **more):
    usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": WHOLE, "per_device_eval_batch_size": WHOLE, "num_train_epochs": 2}
    return kind("out", **usual | sizes | {"optim": "sgd", "learning_rate": 0.1, "dataloader_pin_memory": False} | more)


def llama(**more):
    return common.model_of(hf.LlamaForCausalLM, hf.LlamaConfig, **more)


def with_loss(loss_of, model=None, rows=None, **more):
    """`loss_of` gets the trainer, the inputs and the model's outputs, whose loss is scaled for the whole step."""

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs, output_hidden_states=True, num_items_in_batch=num_items_in_batch)
            return loss_of(self, inputs, outputs)

    return Own(model or llama(), arguments(**more), common.collate, rows or common.mixed_rows())


class InTheGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, loss, factor):
        context.factor = factor
        return loss.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.factor, None


def is_the_wrong_piece(trainer, inputs):
    """From step 3 on, the piece with the batch's row that starts with the highest token."""
    first = int(inputs["input_ids"][:, 0].max())
    return trainer.state.global_step >= 2 and len(inputs["input_ids"]) < WHOLE and first >= 100


@case(wrong_by_2_percent=(1.02, False), wrong_by_20_percent_in_bfloat16=(1.2, True))
def wrong_weight(how):
    factor, bf16 = how
    return with_loss(lambda t, inputs, out: out.loss * (factor if is_the_wrong_piece(t, inputs) else 1), bf16=bf16), {}


@case
def wrong_only_in_the_gradient_in_bfloat16():
    def loss(trainer, inputs, outputs):
        return InTheGradient.apply(outputs.loss, 1.2 if is_the_wrong_piece(trainer, inputs) else 1.0)

    return with_loss(loss, bf16=True), {}


@case(term_from_step_5=False, term_from_step_5_in_bfloat16=True)
def late_term(bf16):
    def loss(trainer, inputs, outputs):
        if trainer.state.global_step < 4:
            return outputs.loss
        return outputs.loss + 0.05 * losses.in_batch_negatives(outputs.hidden_states[-1], inputs["attention_mask"])

    return with_loss(loss, bf16=bf16), {}


@case
def term_that_a_callback_begins():
    class Begin(hf.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.config.output_router_logits = state.global_step >= 4

    model = common.model_of(hf.MixtralForCausalLM, hf.MixtralConfig, num_local_experts=4, router_aux_loss_coef=0.02)
    return Trainer(model, arguments(), common.collate, common.mixed_rows(), callbacks=[Begin()]), {}


@case
def schedule_by_calls():
    calls = collections.Counter()

    def loss(trainer, inputs, outputs):
        calls["loss"] += 1
        return outputs.loss * (1 + calls["loss"] / 10)

    return with_loss(loss), {}


@case
def a_step_that_clips():
    class Clipping(Trainer):
        def training_step(self, model, *args, **kwargs):
            loss = super().training_step(model, *args, **kwargs)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

    return Clipping(llama(), arguments(), common.collate, common.mixed_rows()), {}


@case
def a_term_that_only_dropout_makes():
    """The rate is so low that the masks of two runs hardly differ."""

    def loss(trainer, inputs, outputs):
        return outputs.loss + (outputs.logits - trainer.model(**inputs).logits).square().mean()

    return with_loss(loss, llama(attention_dropout=1e-12)), {"mib": 0.5}


@case
def large_running_statistics():
    def loss(trainer, inputs, outputs):
        trainer.centres.lerp_(outputs.hidden_states[-1].detach()[:, 0].mean(0), 0.1)
        return outputs.loss

    trainer = with_loss(loss)
    trainer.centres = torch.zeros(256, common.HIDDEN)
    return trainer, {"more": lambda: {"centres": {"end": trainer.centres.norm().item()}}}


@case
def own_metrics():
    def loss(trainer, inputs, outputs):
        labels = inputs["labels"][:, 1:]
        hits = (outputs.logits[:, :-1].softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0])[labels >= 0]
        trainer.log({"chance": hits.mean().item(), "second_loss": outputs.logits[:, 0, 5].mean().item()})
        trainer.timestep += 1
        trainer.widest = max(trainer.widest, labels.shape[1])
        trainer.recent.append(outputs.loss.item())
        return outputs.loss

    trainer = with_loss(loss, gradient_accumulation_steps=2)
    vars(trainer).update(timestep=0, widest=0, recent=collections.deque(maxlen=3))

    def more():
        found = {"timestep": trainer.timestep, "widest": trainer.widest, "recent": sum(trainer.recent)}
        return {name: {"end": value} for name, value in found.items()}

    return trainer, {"more": more}


@case
def a_metric_that_no_rule_merges():
    def loss(trainer, inputs, outputs):
        trainer.log({"spread": outputs.logits[:, 0, 5].std(unbiased=False).item()})
        return outputs.loss

    return with_loss(loss), {}


@case
def positions_that_follow_the_width():
    """They change only beyond 64 tokens, which no short row shows."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = llama(rope_parameters=rope, max_position_embeddings=256, initializer_range=0.2)
    return Trainer(model, arguments(), common.collate, common.mixed_rows()), {}


@case
def equal_rows():
    draw = random.Random(0)
    return Trainer(llama(), arguments(), train_dataset=[common.row(120, draw) for _ in range(32)]), {}


@case
def padded_rows_and_a_plain_mean():
    padded = common.collate(common.mixed_rows())
    rows = [{name: value[place] for name, value in padded.items()} for place in range(32)]
    trainer = Trainer(llama(), arguments(gradient_accumulation_steps=2), train_dataset=rows)
    trainer.model_accepts_loss_kwargs = False
    return trainer, {}


@case
def a_collator_that_draws():
    draw = random.Random(3)

    def collate(rows):
        batch = common.collate(rows)
        batch["labels"][:, draw.randrange(1, 10)] = -100
        return batch

    return Trainer(llama(), arguments(), collate, common.mixed_rows()), {}


@case
def a_collator_that_tokenises():
    rows = [{"text": " ".join(map(str, row["input_ids"]))} for row in common.mixed_rows()]

    def collate(rows):
        ids = [list(map(int, row["text"].split())) for row in rows]
        return common.collate([{"input_ids": own, "labels": own} for own in ids])

    return Trainer(llama(), arguments(remove_unused_columns=False), collate, rows), {}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(common.mixed_rows(26))


@case(stream_in_a_worker=False, stream_with_a_loss_of_its_own=True)
def stream(is_own):
    if is_own:
        return with_loss(lambda *own: own[2].loss * 2, rows=Stream(), max_steps=6), {}
    return Trainer(llama(), arguments(max_steps=6, dataloader_num_workers=1), common.collate, Stream()), {}


@case
def weighted_classes():
    """The rare class comes only in the third batch."""
    rows = [{**row, "labels": 2 if place == 18 else place % 2} for place, row in enumerate(common.mixed_rows())]
    model = common.model_of(hf.LlamaForSequenceClassification, hf.LlamaConfig, num_labels=3)

    def loss(trainer, inputs, outputs):
        return F.cross_entropy(outputs.logits, inputs["labels"], torch.tensor([1.0, 1.0, 9.0]))

    return with_loss(loss, model, rows, train_sampling_strategy="sequential"), {}


@case
def batch_norm_under_checkpointing():
    model = llama()
    for layer in model.model.layers:
        norm = torch.nn.BatchNorm1d(common.HIDDEN)
        layer.post_attention_layernorm.add_module("norm", norm)
        layer.post_attention_layernorm.register_forward_hook(lambda own, _, out: own.norm(out.mT).mT)
    return Trainer(model, arguments(), common.collate, common.mixed_rows()), {}


@case
def images():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 4}
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=96, patch_size=8, num_labels=3, **sizes))
    rows = [{"pixel_values": torch.randn(3, 96, 96), "labels": place % 3} for place in range(32)]
    trainer = Trainer(model, arguments(learning_rate=0.01, dataloader_num_workers=1), train_dataset=rows)
    return trainer, {"held_after": "layernorm_before"}


def seq2seq(**more):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 4, "num_heads": 2, "dropout_rate": 0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes))
    rows = [{**row, "labels": row["labels"][: 2 + place % 7]} for place, row in enumerate(common.mixed_rows())]

    def collate(rows):
        batch = common.collate([{**row, "labels": 0} for row in rows])
        labels = [torch.tensor(row["labels"]) for row in rows]
        return batch | {"labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100)}

    def metrics(found):
        return {"tokens": float(found.predictions.sum()), "shape": found.predictions.size}

    args = arguments(hf.Seq2SeqTrainingArguments, learning_rate=0.01, **more)
    return hf.Seq2SeqTrainer(model, args, collate, rows, rows[:12], compute_metrics=metrics)


@case
def an_encoder_and_a_decoder():
    return seq2seq(), {"held_after": tuple(f"encoder.block.{block}.layer.0.layer_norm" for block in range(4))}


@case
def an_evaluation_that_generates():
    trainer = seq2seq(predict_with_generate=True, generation_max_length=6, eval_strategy="epoch")
    return trainer, {"held_after": "encoder.block.0.layer.0.layer_norm", "mib": 3}


@case(predictions=True, an_evaluation_after_the_training=False)
def evaluation(is_inside):
    draw = random.Random(0)
    evaluated = [common.row(700 if place == 3 else 10 + place, draw, 34, 128) for place in range(13)]
    weights = torch.arange(700.0).numpy()

    def metrics(found):
        return {"by place": float((found.predictions[:8] @ weights * weights[:8]).sum())}

    args = arguments(eval_strategy="epoch" if is_inside else "no")
    trainer = Trainer(llama(), args, common.collate, [common.row(20, draw) for _ in range(32)], evaluated)
    trainer.compute_metrics = metrics
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.logsumexp(-1)
    return trainer, {} if is_inside else {"afterwards": trainer.evaluate}


@case
def an_evaluation_with_no_room_for_its_shortened_rows():
    def overflow(module, inputs):
        rows, width = inputs[0].shape
        if not module.training and rows == WHOLE and width <= 16:
            torch.empty(1 << 50)

    draw = random.Random(0)
    evaluated = [common.row(250 + 5 * place, draw) for place in range(WHOLE)]
    trainer = Trainer(llama(), arguments(), common.collate, [common.row(20, draw) for _ in range(16)], evaluated)
    trainer.model.get_input_embeddings().register_forward_pre_hook(overflow)
    return trainer, {"afterwards": trainer.evaluate}


@case(experts=False, experts_in_bfloat16=True)
def experts(bf16):
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
    model = common.model_of(hf.Qwen3MoeForCausalLM, hf.Qwen3MoeConfig, **sizes)
    return with_loss(lambda *own: own[2].loss, model, bf16=bf16), {}


@case
def flattened_rows_under_linear_attention():
    """Its recurrence runs on from one row into the next."""
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    model = common.model_of(
        hf.Qwen3_5ForCausalLM, hf.Qwen3_5TextConfig, linear_num_value_heads=2, head_dim=16, **linear
    )
    rows = [{"input_ids": row["input_ids"]} for row in common.mixed_rows()]
    return Trainer(model, arguments(bf16=True), hf.DataCollatorWithFlattening(), rows), {}


@case(as_noisy_as_a_7b=1.0, as_noisy_as_a_7b_and_wrong=1.2)
def noisy(factor):
    """As on a card, another shape takes another kernel, which rounds otherwise."""
    model = llama(initializer_range=0.06)

    def rounded(module, inputs, hidden):
        scale = 1 + hidden.shape[:-1].numel() % 97 / 97
        mantissa, exponent = torch.frexp(hidden.detach().float() * scale)
        return hidden + (torch.ldexp((mantissa * 16).round() / 16, exponent) / scale - hidden.detach()).to(hidden)

    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(rounded)

    def loss(trainer, inputs, outputs):
        return outputs.loss * (factor if is_the_wrong_piece(trainer, inputs) else 1)

    return with_loss(loss, model, num_train_epochs=10, learning_rate=0.003, bf16=True), {}


@case
def one_long_row_among_short_ones():
    """Two of its length would fit, as the pieces of the other batches show. It has a piece to itself."""
    draw = random.Random(0)
    lengths = [150, *[12] * 7, *[38] * 8]
    args = arguments(train_sampling_strategy="sequential")
    return Trainer(llama(), args, common.collate, [common.row(length, draw) for length in lengths]), {}


@case
def a_training_that_grows():
    """Its first steps ran whole, which says nothing of the later ones."""
    draw = random.Random(0)
    return Trainer(llama(), arguments(), common.collate, [common.row(30, draw) for _ in range(32)]), {"grows_at": 3}


@case
def state_in_odd_places():
    """It fits, and must be bit for bit."""

    class Scales:
        draw = random.Random(1)

    count = 0

    def loss(trainer, inputs, outputs, own=torch.Generator().manual_seed(0)):  # noqa: B008
        nonlocal count
        count += 1
        return outputs.loss * (1 + Scales.draw.random() + torch.rand((), generator=own) + count / 10)

    trainer = with_loss(loss)
    trainer.scales = Scales()
    return trainer, {"room_mib": 0}


@case
def state_that_cannot_be_put_back():
    factors = itertools.count(1)
    return with_loss(lambda *own: own[2].loss * next(factors)), {"room_mib": 0}
