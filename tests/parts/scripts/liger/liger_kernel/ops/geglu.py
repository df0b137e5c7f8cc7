import torch
from liger_kernel.ops.swiglu import gate_of

LigerGELUMulFunction = gate_of(lambda gate: torch.nn.functional.gelu(gate, approximate="tanh"))
