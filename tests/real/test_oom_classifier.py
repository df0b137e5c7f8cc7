"""The guard, which sees an exception, and `diagnose`, which sees its traceback, call the same errors an OOM."""

import json
from pathlib import Path

import pytest

from examples.tiny import rig
from swiftguard.core import Kind
from swiftguard.diagnose import diagnose_text

pytestmark = [pytest.mark.extended, pytest.mark.trainer(env="swift4")]

CUDA = "torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB.')"
CUBLAS = "RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`')"
LIMITED = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 40, -1))"
CASES = {
    "raise torch.OutOfMemoryError('in words of its own')": Kind.GPU_OOM,
    "raise RuntimeError('HIP out of memory. Tried to allocate 2.00 GiB.')": Kind.GPU_OOM,
    "raise torch.OutOfMemoryError('Allocation on device ')": Kind.GPU_OOM,
    "raise RuntimeError('Allocation on device 0 would exceed allowed memory. (out of memory)')": Kind.GPU_OOM,
    "raise RuntimeError('Triton Error [CUDA]: out of memory')": Kind.GPU_OOM,
    "raise RuntimeError('cuDNN error: CUDNN_STATUS_ALLOC_FAILED')": Kind.GPU_OOM,
    "raise RuntimeError('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED')": Kind.GPU_OOM,
    "raise RuntimeError('CUDA error: out of memory\\nCUDA kernel errors might be reported later')": Kind.GPU_OOM,
    f"raise {CUBLAS}": Kind.GPU_OOM,
    f"try: raise {CUDA}\nexcept Exception as error: raise ValueError('the layer failed') from error": Kind.GPU_OOM,
    f"try: raise {CUDA}\nfinally: {{}}['clean-up']": Kind.GPU_OOM,
    "torch.empty(1 << 58)": Kind.HOST_OOM,
    "bytearray(1 << 60)": Kind.HOST_OOM,
    "raise OSError(12, 'Cannot allocate memory')": Kind.HOST_OOM,
    "raise RuntimeError('out of resource: shared memory, Required: 131072, Hardware limit: 101376')": Kind.OTHER_ERROR,
    "raise RuntimeError('CUDA error: an illegal memory access was encountered')": Kind.OTHER_ERROR,
    f"try: raise RuntimeError('CUDA error: device-side assert triggered')\nfinally: raise {CUBLAS}": Kind.OTHER_ERROR,
    "torch.zeros(2) + torch.zeros(3)": Kind.OTHER_ERROR,
    "raise RuntimeError('could not create a primitive')": Kind.OTHER_ERROR,
    f"{LIMITED}; raise RuntimeError('could not create a primitive descriptor for a matmul')": Kind.OTHER_ERROR,
    f"{LIMITED}; raise RuntimeError('could not create a primitive')": Kind.HOST_OOM,
}
IN_A_RETRY = "raise ValueError('a row has no labels')"
JUDGE = f"""
import json, sys, torch
from swiftguard.runtime.redo import oom

def judge(code):
    try:
        exec(code)
    except Exception as error:
        found = {{kind: oom.is_oom(error, torch.device(kind)) for kind in ("cpu", "cuda")}}
        return dict(found, traceback=oom.described(error))

judged = {{code: judge(code) for code in json.loads(sys.argv[1])}}
try:
    raise {CUDA}
except RuntimeError:
    judged[{IN_A_RETRY!r}] = judge({IN_A_RETRY!r})
print(json.dumps(judged))
"""


@pytest.fixture(scope="module")
def judged():
    argv = ["python", "-c", JUDGE, json.dumps(list(CASES))]
    return json.loads(rig.succeeded(rig.run(argv, Path(__file__).parents[2], rig.environment("swift4"))).stdout)


@pytest.mark.parametrize(("code", "kind"), CASES.items())
def test_both_agree(judged, code, kind):
    assert diagnose_text(judged[code]["traceback"]).kind is kind
    assert judged[code]["cuda"] == (kind is Kind.GPU_OOM)
    assert judged[code]["cpu"] == (kind is not Kind.OTHER_ERROR)


def test_an_oom_that_the_script_is_already_handling_explains_no_later_error(judged):
    assert not judged[IN_A_RETRY]["cuda"]
