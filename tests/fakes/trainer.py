"""A simulated trainer: `swift`, `torchrun` and a Trainer script in one. It needs no torch, and trains nothing.

It takes memory by a simple model of its flags, prints what a real trainer prints, and writes checkpoints of the real
layout. The memory is that of the simulated GPU, or real host memory with --use_cpu. What it does is appended to the
file $EMULATED_GPU/events.
"""

import ctypes
import json
import mmap
import os
import signal
import sys
import time

MIB = 1 << 20
WORKLOAD = {
    # Sizes are in MiB: a row's at 1024 tokens, and an image's at a million pixels.
    "weights": 2000,
    "gradients": 0,
    "optimizer": 0,
    "row": 500,
    "image": 0,
    "eval_row": 0,
    "fragmented": 0,
    "vllm": 0,  # what a colocated vLLM needs for its weights and the least cache
    "steps": 6,
    "step_seconds": 0,
    "heavy_step": None,  # its rows and images take three times the memory
    "heavy_rank": None,  # the only one that meets them
    "fault": None,  # error, sigkill, shm, caught_oom or pause, before the step `fault_step`
    "fault_step": 2,
    "short_of_memory": (),  # a phase and a step for each OOM that has nothing to do with the settings, in their order
    "hangs_after_oom": False,
    "torn_checkpoint": None,  # the step whose checkpoint is cut short
    "waits_to_be_seen": False,  # each new peak is held until NVML has been read
    "chatter": 0,  # of ordinary output at each step
}
FRAMES = {
    "load": ["modeling_utils.py:from_pretrained"],
    "forward": ["trainer.py:training_step", "trainer.py:compute_loss", "models/llama/modeling_llama.py:forward"],
    "backward": ["trainer.py:training_step", "../torch/autograd/graph.py:_engine_run_backward"],
    "optimizer": ["trainer.py:_inner_training_loop", "../torch/optim/adam.py:_init_group"],
    "save": ["trainer.py:_inner_training_loop", "trainer.py:_save_checkpoint", "trainer.py:save_model"],
    "vllm": ["../swift/rlhf_trainers/grpo_trainer.py:__init__", "../vllm/v1/worker/gpu_worker.py:init_device"],
    "eval": ["trainer.py:_inner_training_loop", "trainer.py:evaluate", "trainer.py:prediction_step"],
}
STATE = os.environ.get("EMULATED_GPU", ".")


def note(event, **values):
    with open(f"{STATE}/events", "a") as file:
        file.write(json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **values}) + "\n")


def traceback(phase, message):
    places = (frame.split(":") for frame in FRAMES[phase])
    frames = "".join(f'  File "site-packages/transformers/{path}", line 1, in {name}\n' for path, name in places)
    sys.stderr.write(f"\nTraceback (most recent call last):\n{frames}{message}\n")
    sys.stderr.flush()


def parse(words):
    flags = {}
    for word, following in zip(words, [*words[1:], "--"], strict=False):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags[name.replace("-", "_")] = value if equals else "true" if following.startswith("--") else following
    return flags


class OutOfMemory(Exception):
    pass


class Gpu:
    def __init__(self, waits_to_be_seen):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        self.card = int(visible[int(os.environ.get("LOCAL_RANK", "0"))])
        with open(f"{STATE}/cards") as file:
            self.total = int(file.readlines()[self.card].split()[0])
        self.ledger = ctypes.CDLL("libnvidia-ml.so.1")  # see swiftguard/emulator/ledger.h
        self.ledger.free_on.restype = ctypes.c_size_t
        self.held = self.peak = 0
        self.waits_to_be_seen = waits_to_be_seen

    def hold(self, size, wasted=0):
        if not self.ledger.charge(self.card, ctypes.c_ssize_t(size + wasted - self.held)):
            raise OutOfMemory(self.complaint(self.ledger.free_on(self.card), wasted))
        self.held = size + wasted
        if self.waits_to_be_seen and self.held > self.peak:
            self.peak, seen = self.held, self.ledger.readings(0)
            while self.ledger.readings(0) < seen + 4:
                time.sleep(0.005)

    def complaint(self, free, wasted=0):
        return (
            f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 256.00 MiB. GPU 0 has a total capacity of "
            f"{self.total / 2**30:.2f} GiB of which 12.00 MiB is free. Including non-PyTorch memory, this process has "
            f"{(self.held + free) / 2**30:.2f} GiB memory in use. Of the allocated memory "
            f"{(self.held + free - wasted) / 2**30:.2f} GiB is allocated by PyTorch, and {wasted / MIB + 8:.2f} MiB is "
            "reserved by PyTorch but unallocated."
        )


class Host:
    def hold(self, size, wasted=0):
        self.pages = None
        try:
            self.pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # counts against RLIMIT_DATA, and is never touched
        except OSError:
            raise OutOfMemory(
                "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate "
                f"memory: you tried to allocate {size} bytes. Error code 12 (Cannot allocate memory)"
            ) from None


class Run:
    def __init__(self, words, is_swift, workload):
        self.flags = flags = parse(words)
        self.load = WORKLOAD | workload | json.loads(os.environ.get("SIMULATED_WORKLOAD", "{}"))
        self.rank, self.ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.is_first_on_its_node = os.environ.get("LOCAL_RANK", "0") == "0"
        self.batch = int(flags.get("per_device_train_batch_size", 1))
        self.steps = int(flags.get("max_steps", self.load["steps"]))
        self.is_trial = flags.get("save_strategy") == "no"
        self.checkpointing = flags.get("gradient_checkpointing", str(is_swift)).lower() == "true"
        self.output = flags.get("output_dir", "output")
        self.is_swift = is_swift
        self.step = 0
        self.device = Host() if "use_cpu" in flags else Gpu(self.load["waits_to_be_seen"])

    def static_sizes(self):
        """Weights, gradients and optimizer state on this rank."""
        config = self.flags.get("deepspeed", "zero0")
        if config.endswith(".json"):
            with open(config) as file:
                zero = json.load(file)["zero_optimization"]
            stage, offload = zero["stage"], zero.get("offload_optimizer", {}).get("device") == "cpu"
        else:
            stage, offload = int(config[4]), "offload" in config
        weights, gradients, optimizer = (
            self.load[name] / (self.ranks if stage >= since else 1)
            for name, since in (("weights", 3), ("gradients", 2), ("optimizer", 1))
        )
        return weights / (4 if offload and stage == 3 else 1), gradients * (not offload), optimizer * (not offload)

    def hold(self, phase, mib):
        expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        wasted = self.load["fragmented"] * (phase == "forward" and not expandable)
        try:
            self.run_out_by_chance(phase)
            self.device.hold(int(mib * MIB), wasted * MIB)
        except OutOfMemory as error:
            note("oom", phase=phase)
            traceback(phase, error)
            if self.load["hangs_after_oom"]:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                time.sleep(3600)
            sys.exit(1)

    def run_out_by_chance(self, phase):
        for number, place in enumerate(self.load["short_of_memory"]):
            if not os.path.exists(mark := f"{STATE}/short-of-memory-{number}"):
                if place == [phase, self.step]:
                    open(mark, "w").close()
                    raise OutOfMemory(self.device.complaint(self.device.total - self.device.held))
                return

    def meet(self):
        """As real ranks do. Or one of them could fail, and end the launch, before rank 0 has noted it."""
        if meeting := os.environ.get("SIMULATED_MEETING"):
            if self.is_first_on_its_node:
                open(meeting, "w").close()
            wait_for(meeting)
        self.reduce("start")

    def reduce(self, name):
        """Ranks on several nodes wait for each other with no limit, as they do under ms-swift."""
        if launch := os.environ.get("SIMULATED_LAUNCH"):
            open(f"{launch}-{name}-{self.rank}", "w").close()
            for rank in range(self.ranks):
                wait_for(f"{launch}-{name}-{rank}")

    def weight_of(self, step):
        return 3 if step == self.load["heavy_step"] and self.load["heavy_rank"] in (None, self.rank) else 1

    def train(self):
        flags, load = self.flags, self.load
        if self.is_first_on_its_node:
            note("launch", flags=flags, trial=self.is_trial, pixels=os.environ.get("MAX_PIXELS"))
        self.meet()
        self.open_output()
        weights, gradients, optimizer = self.static_sizes()
        self.hold("load", weights)
        if flags.get("vllm_mode") == "colocate":
            weights += self.start_vllm(weights)
        if "resume_from_checkpoint" in flags:
            with open(f"{flags['resume_from_checkpoint']}/trainer_state.json") as file:
                state = json.load(file)
            self.step, self.batch = state["global_step"], state["train_batch_size"]  # as transformers 4 does
        length = int(flags.get("max_length", flags.get("max_seq_length", 1024)))
        pixels = int(os.environ.get("MAX_PIXELS", 4_000_000))
        row = load["row"] * length / 1024 / (4 if self.checkpointing else 1) + load["image"] * pixels / 1e6
        self.draw()
        for step in range(self.step + 1, self.steps + 1):
            if step == load["fault_step"] and load["fault"]:
                self.go_wrong(load["fault"])
            self.reduce(f"before-{step}")  # or one node could fail before the other has noted the last step
            activations = self.batch * row * self.weight_of(step)
            self.hold("forward", weights + activations)
            self.hold("backward", weights + activations + gradients)
            self.reduce(step)
            self.hold("optimizer", weights + gradients + optimizer)
            time.sleep(load["step_seconds"])
            self.step = step
            self.draw()
            self.log()
            if step % int(flags.get("eval_steps", 1 << 30)) == 0:
                self.hold("eval", weights + load["eval_row"] * int(flags.get("per_device_eval_batch_size", 1)))
            if not self.is_trial and (step % int(flags.get("save_steps", 500)) == 0 or step == self.steps):
                self.hold("save", weights + gradients + optimizer)
                self.save()
        sys.stderr.write("\n")

    def start_vllm(self, weights):
        """Returns what it holds during training."""
        utilization, total = float(self.flags.get("vllm_gpu_memory_utilization", 0.9)), self.device.total / MIB
        share, free = utilization * total, total - weights * (self.flags.get("offload_model") != "true")
        if self.load["vllm"] <= share <= free:
            return share * (self.flags.get("sleep_level", "0") == "0")
        no_cache = "No available memory for the cache blocks. Try increasing `gpu_memory_utilization`"
        not_free = (
            f"Free memory on device cuda:0 ({free / 1024:.2f}/{total / 1024:.2f} GiB) on startup is less than desired "
            f"GPU memory utilization ({utilization}, {share / 1024:.2f} GiB)."
        )
        traceback("vllm", f"ValueError: {not_free if share > free else no_cache}")
        sys.exit(1)

    def open_output(self):
        if self.is_swift and self.flags.get("add_version") != "false":
            self.output = os.environ.get("SIMULATED_OUTPUT") or new_version(self.output)
            print(f"[INFO:swift] output_dir: {os.path.abspath(self.output)}", file=sys.stderr, flush=True)

    def draw(self):
        if self.rank == 0:
            share = self.step * 100 // self.steps
            bar = f"{share:3}%|{'█' * (share // 10):10}| {self.step}/{self.steps} [00:01<00:01,  2.00it/s]"
            sys.stderr.write(f"\r{'Train: ' * self.is_swift}{bar}")
            sys.stderr.flush()

    def log(self):
        if self.rank == 0:
            rows = self.batch * int(self.flags.get("gradient_accumulation_steps", 1)) * self.ranks
            note("step", step=self.step, rows=rows, trial=self.is_trial)
            print({"loss": round(2 / self.step, 4), "epoch": round(self.step / self.steps, 2)}, flush=True)
            for _ in range(self.load["chatter"]):
                sys.stdout.buffer.write(b"[INFO:swift] labels: the quick brown fox jumps over a lazy dog.\n" * 16384)

    def save(self):
        folder = f"{self.output}/checkpoint-{self.step}"
        os.makedirs(folder, exist_ok=True)
        files = {f"rng_state_{self.rank}.pth" if self.ranks > 1 else "rng_state.pth": "state"}
        if self.rank == 0 or (self.is_first_on_its_node and self.flags.get("save_on_each_node") == "true"):
            files["adapter_model.bin"] = "weights"
            if self.flags.get("save_only_model") != "true":
                files |= {"optimizer.pt": "moments" * (self.step != self.load["torn_checkpoint"]), "scheduler.pt": "lr"}
            files["trainer_state.json"] = json.dumps({"global_step": self.step, "train_batch_size": self.batch})
        for name, text in files.items():
            with open(f"{folder}/{name}", "w") as file:
                file.write(text)

    def go_wrong(self, fault):
        if fault == "error":
            traceback("forward", f"ValueError: a row has no labels {os.environ.get('HF_TOKEN', '')}")
            sys.exit(3)
        elif fault == "shm":
            traceback("forward", "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.")
            sys.exit(1)
        elif fault == "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "caught_oom":
            traceback("forward", self.device.complaint(0))
        elif fault == "pause":
            note("paused")
            while not os.path.exists(f"{STATE}/go"):
                time.sleep(0.01)


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)


def join_the_nodes():
    """Returns the stem of the files through which this launch's ranks talk, if they are on several nodes."""
    if network := os.environ.get("SIMULATED_NETWORK"):
        with open(f"{STATE}/launches", "a") as file:
            file.write("x")
            return f"{network}/{file.tell()}"
    return None


def variables_of_a_launch(root):
    """The first node names the output folder."""
    launch = join_the_nodes()
    if launch is None:
        return {"SIMULATED_OUTPUT": new_version(root)}
    if os.environ["NODE_RANK"] == "0":
        os.symlink(os.path.basename(new_version(root)), f"{launch}-output")
    while not os.path.islink(f"{launch}-output"):
        time.sleep(0.005)
    os.makedirs(output := f"{root}/{os.readlink(f'{launch}-output')}", exist_ok=True)
    return {"SIMULATED_OUTPUT": output, "SIMULATED_LAUNCH": launch}


def new_version(root):
    os.makedirs(root, exist_ok=True)
    for number in range(len(os.listdir(root)), 1000):
        try:
            os.mkdir(folder := f"{root}/v{number}-{time.strftime('%Y%m%d-%H%M%S')}")
        except FileExistsError:
            continue
        return folder
    raise FileExistsError(root)


def start_ranks(count, argv, env):
    """As torchrun does: each rank in a session of its own, signals passed on, and one failure ends them all."""
    alive = set()
    nodes, node = (int(os.environ["NNODES"]), int(os.environ["NODE_RANK"])) if "SIMULATED_LAUNCH" in env else (1, 0)
    for rank in range(count):
        ranked = {**os.environ, **env, "RANK": str(node * count + rank), "LOCAL_RANK": str(rank)}
        ranked["WORLD_SIZE"] = str(nodes * count)
        ranked["SIMULATED_MEETING"] = f"{STATE}/meeting-{os.getpid()}"
        alive.add(os.posix_spawn(sys.executable, [sys.executable, *argv], ranked, setsid=True))

    def stop(number, _=None):
        for pid in alive:
            os.kill(pid, number)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    failed = False
    while alive:
        pid, status = os.wait()
        alive.discard(pid)
        if status and not failed:
            failed = True
            stop(signal.SIGTERM)
    if failed:
        sys.exit("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")


def swift():
    if sys.argv[1] not in ("sft", "pt", "rlhf"):
        print("swift", *sys.argv[1:])
    elif "NPROC_PER_NODE" in os.environ and "RANK" not in os.environ:
        variables = variables_of_a_launch(parse(sys.argv).get("output_dir", "output"))
        start_ranks(int(os.environ["NPROC_PER_NODE"]), sys.argv, variables)
    else:
        Run(sys.argv[2:], True, {}).train()


def torchrun():
    script = next(position for position, word in enumerate(sys.argv) if word.endswith(".py"))
    start_ranks(int(parse(sys.argv[:script]).get("nproc_per_node", 1)), sys.argv[script:], {})


def script(**workload):
    if launch := join_the_nodes():
        os.environ["SIMULATED_LAUNCH"] = launch
    Run(sys.argv[1:], False, workload).train()
