"""Advice fits the place that ran out, calls only the same training so, and offers the guard only where it works."""

import re

import pytest

from swiftguard.core import Command
from swiftguard.diagnose import Scanner, diagnose_text
from swiftguard.runtime.shared.knobs import KNOBS
from tests.diagnose.shapes import BACKWARD, EVAL, FORWARD, LOAD, LOSS, OPTIMIZER, STEP, allocator_message, traceback
from tests.diagnose.test_advice import FACTORY, MEGATRON, RUN_SH, SCRIPT, SMALLER_BATCH, TRL, check, tower

OFFER = "under swiftguard"
TRL_GRPO = (*SCRIPT, ("trl/trainer/grpo_trainer.py", "training_step", "output = super().training_step(model)"))
SYNC = (("swift/rlhf_trainers/rollout_mixin.py", "_move_model_to_vllm", "self._move_full_model_to_vllm()"),)
ENGINE = (("vllm/v1/worker/gpu_model_runner.py", "execute_model", "hidden = self.model(input_ids)"),)
GENERATE = (("transformers/generation/utils.py", "generate", "result = self._sample("), FORWARD[-1])
HEAD = (*STEP, ("transformers/models/llama/modeling_llama.py", "forward", "logits = self.lm_head(hidden)"))
ENGINE_LOADS = (("vllm/v1/worker/gpu_model_runner.py", "load_model", "self.model = loader.load_model()"),)
WAKING_TO_SYNC = ("trl/generation/vllm_generation.py", "sync_weights", 'self.llm.wake_up(tags=["weights"])')
REWARDS = ("trl/trainer/grpo_trainer.py", "_calculate_rewards", "rewards = reward_func(**inputs).logits")
COLOCATED = "--rlhf_type grpo --use_vllm true --vllm_mode colocate"
BESIDE_A_SERVER = "--rlhf_type grpo --use_vllm true --vllm_server_host 10.0.0.2"
DUMP = (
    "[INFO:swift] args: RLHFArguments(\nper_device_train_batch_size=4,\nrlhf_type=dpo,\nloss_type=None,\n"
    "cpo_alpha=1.0,\n"
    "rpo_alpha=None,\ngroup_by_length=False,\nlabel_smoothing_factor=0.0,\nrouter_aux_loss_coef=0.0,\nadafactor=False,\n"
    "neftune_noise_alpha=None,\noptim=OptimizerNames.ADAMW_TORCH,\nteacher_deepspeed=None,\nteacher_model=None,\n"
    "use_vllm=False,\nvllm_server_host=None,\ntorch_compile=False,\ntorch_compile_mode=None,\nuse_galore=False,\n)\n"
    '"router_aux_loss_coef": 0.001,\n'
)


def swift(flags, frames):
    return RUN_SH.format(f"--per_device_train_batch_size 4 {flags}") + traceback(frames)


def experimental(task, frames):
    return traceback((*SCRIPT, (f"trl/experimental/{task}/{task}_trainer.py", "training_step", "step()"), *frames))


def same_training(text):
    found = re.search(r"For the same training, .*?\.(?: |$)", diagnose_text(text).advice)
    return found[0] if found else ""


@pytest.mark.parametrize(
    ("text", "named", "unnamed"),
    [
        (swift("", HEAD), ["logits", "liger"], ["activations", "flash"]),
        (
            traceback((*MEGATRON, ("megatron/core/models/gpt/gpt_model.py", "forward", "x = self.output_layer(h)"))),
            ["logits"],
            [],
        ),
        (traceback((*TRL_GRPO, ("trl/trainer/grpo_trainer.py", "_get_logps", "logits = logits / t"))), ["logits"], []),
        (
            traceback((*TRL_GRPO, ("trl/trainer/grpo_trainer.py", "_get_logps", "logits = model(x).logits"))),
            [],
            ["logits"],
        ),
        (traceback((*STEP, ("m/modeling_x.py", "forward", "router_logits = self.gate(h)"))), ["activations"], []),
        (swift("--freeze_vit false --vit_gradient_checkpointing false", BACKWARD), ["--vit_gradient"], []),
        (
            swift("--freeze_vit true --vit_gradient_checkpointing false", tower("x/vit")),
            ["tower"],
            ["--vit_", "freeze"],
        ),
        (
            swift(f"{COLOCATED} --deepspeed zero3", SYNC),
            ["move_model_batches", "sleep_level"],
            ["BUCKET", "offload_model"],
        ),
        (
            swift(f"{BESIDE_A_SERVER} --deepspeed zero3", SYNC),
            ["move_model_batches", "BUCKET"],
            ["sleep", "utilization"],
        ),
        (
            traceback((*TRL_GRPO, ("trl/generation/vllm_generation.py", "sync_weights", "gather()"))),
            ["gathered"],
            ["move_"],
        ),
        (swift(BESIDE_A_SERVER, ENGINE), ["server ran out", "--vllm_max_num_seqs"], ["sleep", "offload"]),
        (f"+ trl vllm-serve --model m\n{traceback(ENGINE)}", ["--gpu_memory_utilization"], ["sleep", "seqs", "--vllm"]),
        (f"INFO vLLM API server version 0.11\n{traceback(ENGINE)}", ["--gpu-memory-utilization"], ["sleep"]),
        (f"INFO Uvicorn running on\n{swift(COLOCATED, ENGINE)}", ["together", "sleep_level"], []),
        (
            "+ swift rollout --model m\nValueError: No available memory for the cache blocks.",
            ["raise --vllm_gpu"],
            ["as a server"],
        ),
        (swift("--rlhf_type grpo --deepspeed zero3", GENERATE), ["ds3_gather_for_generation"], [SMALLER_BATCH]),
        (swift("--rlhf_type grpo --deepspeed zero2", GENERATE), ["generation_batch_size"], ["ds3_"]),
        (swift("--rlhf_type gkd --deepspeed zero2", LOSS), ["offload_teacher_model", "--teacher_deepspeed"], []),
        (
            swift("--rlhf_type gkd --teacher_deepspeed zero3 --offload_teacher_model true --deepspeed zero2", LOSS),
            ["ZeRO-3"],
            ["teacher"],
        ),
        (
            swift("--rlhf_type gkd --deepspeed zero2", LOAD).replace(
                "Traceback",
                "[INFO:swift] Using teacher_deepspeed config: "
                "{'zero_optimization': {'stage': 3, 'offload_optimizer': {'device': 'cpu'}}}\nTraceback",
            ),
            ["student under ZeRO-3", "offload"],
            ["more devices"],
        ),
        (
            traceback((*SCRIPT, ("trl/experimental/gkd/gkd_trainer.py", "compute_loss", "model(x)"))),
            ["max_new_tokens"],
            [],
        ),
        (
            RUN_SH.format(BESIDE_A_SERVER) + traceback(FORWARD, f"RuntimeError: {allocator_message(own='30.50 GiB')}"),
            ["Other processes", "rollout server"],
            [],
        ),
        (swift("--rlhf_type gkd --deepspeed zero3 --teacher_deepspeed zero2", LOAD), ["--teacher_deepspeed zero3"], []),
        (swift("--rlhf_type gkd --deepspeed zero3", LOAD), ["more devices"], ["--teacher_deepspeed"]),
        (swift("--rlhf_type grpo --teacher_model /models/t", LOSS), ["offload_teacher_model"], []),
        (traceback((*TRL_GRPO, WAKING_TO_SYNC, ENGINE[0])), ["together"], ["gathered"]),
        ('INFO: 127.0.0.1:5 - "POST /generate/ HTTP/1.1" 200 OK\n' + traceback(ENGINE), ["server ran out"], ["sleep"]),
        (f"+ swift rollout --model m\n{traceback(ENGINE_LOADS)}", ["tensor_parallel_size"], ["utilization"]),
        (swift(COLOCATED, ENGINE_LOADS), ["tensor_parallel_size"], ["utilization"]),
        (traceback((*TRL_GRPO, REWARDS, FORWARD[-1])), ["reward model"], [SMALLER_BATCH, "checkpointing"]),
        (swift("", (EVAL[0], *tower("x/vit"))), ["tower", "images"], ["logits", "max_length"]),
        (swift("", (EVAL[0], *LOSS[2:])), ["logits in chunks"], []),
    ],
    ids=range(32),
)
def test_the_advice_fits_the_place(text, named, unnamed):
    check(text, named, unnamed)


@pytest.mark.parametrize(
    ("text", "option", "has_it"),
    [
        (swift("--rlhf_type dpo", FORWARD), "sequence_parallel", True),
        (swift("--rlhf_type gkd", FORWARD), "sequence_parallel", False),
        (swift("--rlhf_type kto", FORWARD), "sequence_parallel", False),
        (swift("--rlhf_type rm", FORWARD), "sequence_parallel", False),
        (experimental("kto", HEAD), "liger", True),
        (experimental("orpo", HEAD), "liger", False),
        ("--deepspeed zero3.json\n" + experimental("online_dpo", GENERATE), "ds3_gather", True),
        ("--deepspeed zero3.json\n" + experimental("gkd", GENERATE), "ds3_gather", False),
        (experimental("nash_md", FORWARD), "max_new_tokens", True),
        (experimental("gold", FORWARD), "max_completion_length", True),
    ],
    ids=range(10),
)
def test_an_option_is_named_only_for_a_task_that_has_it(text, option, has_it):
    assert (option in diagnose_text(text).advice) is has_it


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--loss_type infonce", "negatives"),
        ("--loss_type online_contrastive", "hard pairs"),
        ("--rlhf_type kto", "KL baseline"),
        ("--rlhf_type orpo", "ORPO averages"),
        ("--rlhf_type dpo --loss_type sigmoid sft", "DPO averages"),
        ("--rlhf_type dpo --loss_type aot_pair", "AOT"),
        ("--rlhf_type grpo --loss_type bnpo", "bnpo"),
        ("--rlhf_type grpo --loss_type dapo", "not known"),
        ("--rlhf_type grpo --top_entropy_quantile 0.2", "threshold"),
        ("--rlhf_type gkd --lmbda 0", "GKD"),
        ("--router_aux_loss_coef 1e-3", "router"),
        ("--group_by_length --seed 1", "orders the rows"),
        ("--neftune_noise_alpha=5", "NEFTune"),
    ],
)
def test_a_batch_that_decides_the_loss_is_not_lowered_for_the_same_training(flags, reason):
    assert SMALLER_BATCH not in same_training(swift(flags, FORWARD))
    check(swift(flags, FORWARD), [SMALLER_BATCH, reason], [])


@pytest.mark.parametrize(
    "frames",
    [
        (*FACTORY, ("llamafactory/train/kto/workflow.py", "run_kto", "trainer.train()"), *FORWARD),
        (*SCRIPT, ("sentence_transformers/losses/MultipleNegativesRankingLoss.py", "forward", "f(x)"), *FORWARD),
        (*TRL, *STEP, ("transformers/models/qwen3_moe/modeling_qwen3_moe.py", "forward", "self.mlp(x)")),
        (*SCRIPT, ("trl/experimental/bco/bco_trainer.py", "compute_loss", "f(x)"), *FORWARD),
        (*SCRIPT, ("trl/experimental/sdft/sdft_trainer.py", "compute_loss", "f(x)"), *FORWARD),
        (*SCRIPT, *STEP[:2], ("/work/tune.py", "compute_loss", "outputs = model(x)"), FORWARD[-1]),
    ],
    ids=["kto", "negatives", "experts", "bco", "unknown", "own"],
)
def test_the_traceback_alone_shows_such_a_loss(frames):
    assert SMALLER_BATCH not in same_training(traceback(frames))


def test_a_logged_router_loss_shows_it_too():
    assert SMALLER_BATCH not in same_training("{'loss': 1.2, 'aux_loss': 0.02}\n" + traceback(FORWARD))


@pytest.mark.parametrize(
    "text",
    [
        DUMP + traceback(FORWARD),
        swift("--rlhf_type grpo", FORWARD),
        "[INFO:swift] x\n" + swift("--rlhf_type grpo --loss_type dapo", FORWARD) + "swift.__version__: 4.6.0\n",
        "+ INFONCE_USE_BATCH=false\n" + swift("--loss_type infonce", FORWARD),
        swift("--rlhf_type simpo --cpo_alpha 0", FORWARD),
        "{'loss': 1.2, 'aux_loss': 0.0}\n" + traceback(FORWARD),
        traceback((("/src/ms-swift/swift/trainers/trainers.py", "compute_loss", "outputs = model(x)"), *FORWARD)),
    ],
    ids=range(7),
)
def test_any_other_batch_is(text):
    assert SMALLER_BATCH in same_training(text)


@pytest.mark.parametrize(
    ("flags", "frames", "remedy"),
    [
        ("--optimizer muon", OPTIMIZER, "ZeRO"),
        ("--optim adamw_bnb_8bit", OPTIMIZER, "offload"),
        ("--rlhf_type grpo", LOSS, "liger"),
        ("--rlhf_type grpo", GENERATE, "fewer completions"),
        ("--per_device_eval_batch_size 4 --load_best_model_at_end true", EVAL, "per_device_eval"),
    ],
)
def test_other_changes_are_not_called_the_same_training(flags, frames, remedy):
    assert remedy not in same_training(swift(flags, frames))
    check(swift(flags, frames), [remedy], [])


@pytest.mark.parametrize(
    ("text", "is_offered"),
    [
        (swift("", FORWARD), True),
        (swift("--per_device_eval_batch_size 4", EVAL), True),
        (DUMP + traceback(LOSS), True),
        (traceback((*SCRIPT, *BACKWARD)), True),
        (swift("--rlhf_type grpo", LOSS), True),
        (swift("--rlhf_type gkd", LOSS), True),
        ("{'loss': 0.1, 'reward_std': 0.4}\n" + traceback((*SCRIPT, *BACKWARD)), True),
        (swift("--rlhf_type grpo --use_vllm true", LOSS), True),
        (swift("--rlhf_type grpo --use_vllm true --async_generate true", LOSS), False),
        (swift("--rlhf_type grpo --deepspeed zero2", LOSS), True),
        (swift("--rlhf_type grpo --fsdp fsdp2", LOSS), False),
        (swift("--rlhf_type grpo", LOSS).replace("Traceback", "[rank1]: Traceback"), True),
        (experimental("gold", LOSS), False),
        (swift("--fsdp fsdp2", LOSS), True),
        (swift("--fsdp full_shard", LOSS), False),
        (swift("--sequence_parallel_size 2", LOSS), False),
        (swift("--torch_compile true", LOSS), False),
        (swift("", OPTIMIZER), False),
        (swift("", LOSS).replace("CUDA out", "NPU out"), False),
        (traceback((*MEGATRON, *FORWARD[3:])), False),
        (traceback([("/work/loop.py", "forward", "self.mlp(x)")]), False),
        ("swiftguard: launch 1\n" + swift("", LOSS), False),
    ],
    ids=range(22),
)
def test_the_guard_is_offered_only_where_it_works(text, is_offered):
    assert (OFFER in diagnose_text(text).advice) is is_offered


def test_a_supervised_run_is_not_offered_the_guard():
    scanner = Scanner(Command(("swift", "sft")))
    scanner.feed(swift("", LOSS).encode())
    assert OFFER not in scanner.failure.advice


def test_the_guard_does_not_offer_to_split_a_batch_that_decides_the_loss():
    check(swift("", LOSS), ["splits"], [])
    check(swift("--rlhf_type kto", LOSS), [OFFER], ["splits"])


def test_remedies_come_in_the_order_of_the_search():
    words = {
        "batch_size": SMALLER_BATCH,
        "attention": "attn_impl",
        "checkpointing": "--gradient_c",
        "zero_stage": "ZeRO",
    }
    advice = diagnose_text(swift("--gradient_checkpointing false", FORWARD)).advice
    assert sorted(words, key=lambda knob: advice.index(words[knob])) == [knob for knob in KNOBS if knob in words]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("worker-3 ended, return code: -9", "SIGKILL"),
        ("the container was terminated by signal 9", "SIGKILL"),
        ("任务失败，退出码为137", "SIGKILL"),
        ("Job failed: process exited with -9", "SIGKILL"),
        ("[launcher] rank 3 died: signal 9 (Killed)", "SIGKILL"),
        ("the task failed, error code -9", "SIGKILL"),
        ("The pod was OOMKilled", "too much host memory"),
        ("exit code: 137 (OOMKilled)", "too much host memory"),
        ("Command terminated by signal 15", "from outside"),
        ("api.py:869] failed (exitcode: -11) local_rank: 0 (pid: 143) of binary: python", "native code"),
        ("api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 143) of binary: python", "not ruled out"),
        ("Terminated", "from outside"),
        ("The job ended with exit code 143", "from outside"),
        ("torch.distributed.elastic.multiprocessing.api.SignalException: Process 7 got signal: 1", "terminal"),
        ("slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***", "more time"),
        ("KeyboardInterrupt", "Ctrl-C"),
        ("RuntimeError: Connection closed by peer [10.0.0.3]:5001", "not ruled out"),
        ("ValueError: the handler of SIGTERM must be set in the main thread", "Fix the error"),
    ],
)
def test_a_stop_from_outside_is_no_error_to_fix(line, said):
    assert said in diagnose_text(f"{line}\n").advice
