"""What each trait of a training forbids, and why.

A command's reader reports the traits that its flags show, and an adapter those of the live Trainer.
"""

from __future__ import annotations

from typing import Mapping

# By name. A trait holds if its value is true, and that value fills the `{}` of its reason.
Traits = Mapping[str, object]

SEARCH = 1  # any change: it runs once as typed
REHEARSAL = 1 << 1  # it is bisected instead
GUARD = 1 << 2  # anything of swiftguard's in its step
UNDO = 1 << 3  # steps before step 1, in the launch that is to train
FLAGS = 1 << 4  # a smaller batch with more accumulation, though pieces of the typed batch will do
BATCH = 1 << 5  # a smaller batch of either kind
EVAL_BATCH = 1 << 6
STAGE = 1 << 7  # another stage of ZeRO
OFFLOAD = 1 << 8
WIDTH = 1 << 9  # more tensor parallelism
RESUME = 1 << 10  # going on from one of its checkpoints
STREAM = 1 << 11  # streamed_layers, which needs all that the guard does
ZERO = STAGE | OFFLOAD

_FLAGS_GO_FURTHER = "under ZeRO only flags can change the batch, and they may reach a further Trainer of the script"

# Where several traits forbid the same, the first gives the reason.
TRAITS = {
    # Where and how it runs.
    "use_v1": (SEARCH, "USE_V1 selects another trainer"),
    "use_mca": (SEARCH, "USE_MCA trains with Megatron"),
    "use_kt": (SEARCH, "USE_KT trains with KTransformers"),
    "ray": (SEARCH, "it trains in Ray workers"),
    "cloud": (SEARCH, "it trains in the cloud"),
    "sweep": (SEARCH, "it is a sweep of several trainings"),
    "unread_rollouts": (SEARCH, "swiftguard does not read how {} generates"),
    "own_loop": (SEARCH, "the script has its own training loop"),
    "server_keeps_adapter": (
        SEARCH,
        "a rollout server from before ms-swift 4.2 may answer a second launch with the first one's adapter",
    ),
    "server_stays_taken": (SEARCH, "its rollout server may refuse a second launch of this trainer"),
    "lone_rank": (SEARCH, "it is one of {}. Put swiftguard before what starts them"),
    "nodes_cannot_meet": (SEARCH, "{}"),
    "old_megatron": (SEARCH, "Megatron is searched from ms-swift {} on"),
    "hidden_arguments": (SEARCH, "megatron_extra_kwargs sets {}, which a trial must be able to change"),
    "odd_global_batch": (SEARCH, "global_batch_size is no multiple of micro_batch_size times the data-parallel ranks"),
    # One row's loss depends on the other rows of its micro-batch.
    "infonce": (BATCH, "InfoNCE takes its negatives from the micro-batch"),
    "online_contrastive": (BATCH, "online_contrastive picks its hard pairs from the micro-batch"),
    "bnpo": (BATCH, "the bnpo loss is normalised over each micro-batch"),
    "bco_pair": (BATCH, "bco_pair updates its reward baseline with each micro-batch"),
    "aot": (BATCH, "AOT sorts the rewards within each micro-batch"),
    "kto": (BATCH, "KTO estimates its KL baseline from the micro-batch"),
    "router_loss": (BATCH, "the router's auxiliary loss balances the experts within each micro-batch"),
    # No check runs a generation, so only `rollout_rules` can vouch for one.
    "own_rollouts": (BATCH | GUARD, "{} generates in a step of its own"),
    "own_method": (BATCH | GUARD, "{}"),
    "unlisted": (BATCH, "{} is not known to give the same gradient at another micro-batch"),
    "entropy_quantile": (BATCH, "top_entropy_quantile takes its threshold from the micro-batch"),
    "parallel_rollouts": (
        BATCH,
        "under sequence parallelism, the gradient is not known to be the same at another micro-batch",
    ),
    "replaces_prompts": (BATCH, "the prompts that replace those that are too long are drawn by the micro-batch"),
    "samples_by_batch": (BATCH, "GKD samples its answers for each micro-batch"),
    "entropy_bonus": (BATCH, "the entropy bonus is a mean over each micro-batch's tokens"),
    "sdar": (BATCH, "SDAR's term is a mean over each micro-batch's tokens"),
    "chord": (BATCH | GUARD, "CHORD draws rows of its own for each micro-batch"),
    "multi_turn": (BATCH | GUARD, "a multi-turn rollout may give micro-batches of unequal size"),
    "liger_rollouts": (BATCH | GUARD, "Liger's loss is not known to be the same at another micro-batch, or redone"),
    # Megatron's losses and its sampler.
    "expert_capacity": (BATCH, "an expert's capacity, and so the tokens that are dropped, follow the micro-batch"),
    "z_loss": (BATCH, "the router's z-loss is averaged over each micro-batch"),
    "mean_of_each_batch": (BATCH, "without calculate_per_token_loss, each micro-batch has its own mean"),
    "divided_twice": (BATCH, "Megatron's {} loss shrinks with the number of micro-batches"),
    "weighs_by_batch": (BATCH, "Megatron's {} loss weights a row by the others in its micro-batch"),
    "epochs": (BATCH, "over several epochs, Megatron would take another number of steps at another micro-batch"),
    "unshuffled": (
        BATCH,
        "without dataset_shuffle, the micro-batch decides which of the last rows Megatron never trains on",
    ),
    # Its state.
    "deepspeed": (STREAM, "DeepSpeed places the weights itself"),
    "odd_deepspeed": (UNDO, "DeepSpeed's state cannot be put back with {}"),
    "keeps_its_state": (UNDO, "DeepSpeed would step an optimizer whose state cannot be put back"),
    "streams": (UNDO, "streamed data cannot be rewound"),
    "resumes": (UNDO, "the run resumes from a checkpoint"),
    "optimizer_per_weight": (UNDO, "GaLore keeps a separate optimizer for each weight"),
    # Its step.
    "megatron": (REHEARSAL | GUARD, "Megatron runs its own training loop"),
    "model_in_checkpoint": (REHEARSAL, "it takes its model from the checkpoint, which a trial does not load"),
    "old_swift": (GUARD, "ms-swift is older than 3.0"),
    "badam": (GUARD, "BAdam changes which weights are trained as it steps"),
    "old_transformers": (GUARD, "transformers is older than 4.46"),
    "fsdp": (ZERO | STREAM, "the run uses FSDP"),
    "odd_fsdp": (GUARD, "the run uses {}"),
    "sequence_parallel": (REHEARSAL | GUARD, "sequence parallelism spreads each row over ranks"),
    "counts_steps_by_batch": (BATCH, "batch_size is set, from which Axolotl counts its steps"),
    "packs_by_batch": (REHEARSAL | BATCH, "sample_packing fills each micro-batch from bins of its own size"),
    "colocated_vllm": (REHEARSAL | STREAM, "vLLM takes turns with the trainer on each device"),
    "data_parallel": (REHEARSAL | GUARD, "DataParallel spreads each batch over several GPUs"),
    "counts_batches": (GUARD, "under its accelerate, DeepSpeed would count each piece as a batch"),
    "compiled": (GUARD, "its model is compiled with torch.compile"),
    "finds_its_batch": (GUARD, "auto_find_batch_size handles running out of memory itself"),
    "steps_in_backward": (GUARD | UNDO, "{} optimizer changes the weights during the backward pass"),
    "static_graph": (GUARD, "DDP has a static graph"),
    "split_by_a_file": (GUARD, "a recipe's file splits its batches"),
    "other_device": (GUARD, "it trains on {}"),
    "no_transformers": (REHEARSAL | GUARD, "its environment has no transformers"),
    "ppo": (SEARCH | GUARD, "PPO runs its own training loop"),
    "unknown_rollouts": (GUARD, "{} generates in a step that the guard does not know"),
    "async_rollouts": (GUARD, "async_generate goes on generating in a thread while a step is taken back"),
    "remote_teacher": (GUARD, "its teacher is a server, beside which the guard has never run"),
    "shared_rollouts": (GUARD, "{} generates under FSDP, or on ranks that cannot take a step back together"),
    "generates": (UNDO, "{} generates inside the training step"),
    "trains_on_samples": (REHEARSAL, "{}'s batches depend on what the model generates"),
    "guarded_rollouts": (REHEARSAL, "{}'s rows are generated, and the guard tries only its longest allowed completion"),
    "evaluates_samples": (
        EVAL_BATCH,
        "another evaluation batch would draw other samples, or weigh their tokens otherwise",
    ),
    # A full step has the same gradient at a smaller batch, and yet the training is another.
    "drops_last": (FLAGS, "dataloader_drop_last drops other rows at another batch size"),
    "groups_by_length": (FLAGS, "group_by_length orders the rows by the batch size"),
    "smooths_each_batch": (FLAGS, "with label smoothing, the loss grows with gradient accumulation"),
    "further_trainer_under_zero": (FLAGS, _FLAGS_GO_FURTHER),
    "likelihood_term": (FLAGS, "{} averages its likelihood term over the tokens of each micro-batch"),
    "unknown_last_step": (FLAGS, "a stream's last rows would fall into other steps"),
    "short_last_step": (FLAGS, "the rows of an epoch's short last step would weigh otherwise"),
    "neftune": (FLAGS, "NEFTune's noise follows the length of the batch"),
    "dynamic_positions": (FLAGS, "the model's positions follow the length of the batch"),
    "own_loss": (FLAGS, "a loss of the script's own may change at any step, and nothing would check it"),
    # Sharding.
    "spread_model": (ZERO, "DeepSpeed cannot train a model that one process spreads over several devices"),
    "no_deepspeed": (ZERO, "DeepSpeed is not installed"),
    "no_process_group": (ZERO, "accelerate starts no process group here"),
    "float32_weights": (ZERO, "DeepSpeed would cast the float32 weights to 16 bits"),
    "needs_whole_weights": (ZERO, "ZeRO flattens the weights, and the {} optimizer may need them whole"),
    "on_the_host": (OFFLOAD | STREAM, "the run is in host memory already"),
    "other_optimizer": (OFFLOAD, "offload would replace the {} optimizer with one of DeepSpeed's"),
    "one_rank": (STAGE, "one rank has none to share its state with"),
    "further_trainer": (ZERO, _FLAGS_GO_FURTHER),
    "megatron_fsdp": (OFFLOAD | WIDTH, "the run uses Megatron's FSDP"),
    "no_distributed_adam": (OFFLOAD, "Megatron offloads only its distributed Adam"),
    "widest": (WIDTH, "no larger size divides both the ranks and the attention heads"),
    # Streaming its weights.
    "nothing_frozen": (STREAM, "all weights are trained, and only frozen ones can be streamed"),
    "odd_quantisation": (STREAM, "of quantised weights, only those that bitsandbytes makes in 4 bits are streamed"),
    "several_cards": (STREAM, "one process may spread the model over several devices"),
    "offloads_teacher": (STREAM, "offload_teacher_model moves the teacher's weights itself"),
    "older_loader": (STREAM, "it needs transformers 5"),
    "own_loader": (STREAM, "{} loads and patches its model in ways of its own"),
    # Its checkpoints.
    "saves_no_optimizer": (RESUME, "with no_save_optim, a checkpoint holds no optimizer"),
    "rereads_its_stream": (RESUME, "Megatron would read the streamed rows again from their start"),
    "skips_prompts": (RESUME, "Megatron's GRPO would skip a prompt for each completion that it has trained on"),
    "loads_its_reference": (RESUME, "the checkpoint would become the reference model too"),
    "loses_its_head": (RESUME, "LLaMA-Factory cannot resume a reward model"),
}


def why_not(wanted: int, traits: Traits) -> str | None:
    """None if these traits allow all that is `wanted`. A trait that the table lacks is a KeyError."""
    forbidding = [name for name, holds in traits.items() if TRAITS[name][0] & wanted and holds]
    return next((why.format(traits[name]) for name, (_, why) in TRAITS.items() if name in forbidding), None)
