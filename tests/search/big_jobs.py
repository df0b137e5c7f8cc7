"""Simulated devices for the jobs that are only bisected: Megatron, and a trainer beside vLLM."""

from dataclasses import dataclass, replace

from swiftguard.core import GIB, Failure, Kind, Phase, Setup
from swiftguard.runtime.shared.knobs import Settings
from tests.search.simulation import World, job_of

MEGATRON = Settings(recompute="selective", tensor_parallel=1)
BESIDE_VLLM = Settings(vllm_memory=0.5, vllm_sleep="off")
NO_CACHE = "ValueError: No available memory for the cache blocks."
NOT_FREE = "ValueError: Free memory on device is less than desired GPU memory utilization"


def megatron_job(settings=MEGATRON, **facts):
    fixed = {"checkpointing": "it has recompute"} | facts.pop("fixed", {})
    sharding = {"zero_stages": (), "offload_stages": (0,), "tensor_parallel_sizes": (2, 4)}
    own = {"unrehearsable": "no Trainer", "order_follows_batch": True, "evaluates_in_micro_batch": True}
    return job_of(settings, ranks=4, fixed=fixed, **sharding | own | facts)


def vllm_job(settings=BESIDE_VLLM, **facts):
    fixed = dict.fromkeys(("checkpointing", "expandable_segments"), "kept") | facts.pop("fixed", {})
    return job_of(settings, fixed=fixed, unrehearsable="vLLM", **facts)


@dataclass
class MegatronWorld(World):
    heads: int = 8

    def parts(self, settings):
        parts, size = super().parts(settings), settings.tensor_parallel
        gradients = self.trained // size
        return replace(parts, weights=parts.weights // size, gradients=gradients, optimizer=parts.optimizer // 4)

    def measure(self, settings, batch, evaluation=False, plan=None):
        measure = super().measure(settings, batch, evaluation, plan)
        recomputes = settings.recompute == "full" and not evaluation
        taken = (measure.peaks[0] - self.resident(settings)) // settings.tensor_parallel // (4 if recomputes else 1)
        return replace(measure, peaks=(self.resident(settings) + taken,))

    def at_rest(self, settings):
        return Failure(Kind.OTHER_ERROR) if self.heads % settings.tensor_parallel else super().at_rest(settings)

    def train(self, settings, *span, **options):
        """A step has the same rows at every tensor-parallel size, and evaluation has the micro-batch."""
        steps_alike = replace(settings, grad_accum=max(1, settings.grad_accum // settings.tensor_parallel))
        return super().train(replace(steps_alike, eval_batch_size=settings.batch_size), *span, **options)


@dataclass
class VllmWorld(World):
    vllm_needs: int = 4 * GIB  # for its weights and the least cache
    gathered: int = 0  # by the weight sync, unless that is in parts

    def failure(self, settings, peak, phase, step=None):
        is_beside = settings.vllm_sleep == "off" and phase is not Phase.LOAD
        return super().failure(settings, peak + is_beside * settings.vllm_memory * self.limit, phase, step)

    def at_rest(self, settings):
        share, refusal = settings.vllm_memory * self.limit, Failure(Kind.GPU_OOM, Phase.LOAD, in_vllm=True)
        free = self.limit - (0 if settings.vllm_sleep == "on" else self.parts(settings).weights)
        if share > free:
            return replace(refusal, message=NOT_FREE, free=free, capacity=self.limit)
        if share < self.vllm_needs:
            return replace(refusal, message=NO_CACHE)
        if settings.vllm_sleep == "vllm-only" and share + self.resident(settings) > self.limit:
            return replace(refusal, phase=Phase.GENERATE, step=1, message="out of memory at cumem_allocator.cpp")
        if self.gathered > self.limit and settings.sync_in_parts != "on":
            return replace(refusal, phase=Phase.GENERATE, setup=Setup(uses=("weight_sync",)))
        return super().at_rest(settings)


@dataclass
class TeacherWorld(World):
    teacher: int = 8 * GIB

    def failure(self, settings, peak, phase, step=None):
        is_resident = settings.teacher_offload == "off" and phase is not Phase.LOAD
        return super().failure(settings, peak + is_resident * self.teacher, phase, step)
