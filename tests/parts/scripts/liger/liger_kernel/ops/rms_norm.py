import liger_kernel
import torch
from liger_kernel import note


def normed(hidden, weight, epsilon, offset):
    wide = hidden.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight.float() + offset)).to(
        hidden.dtype
    )


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight, epsilon, offset=0.0, casting_mode="llama", in_place=True, row_mode=None):
        note("norm", "forward")
        assert casting_mode in ("llama", "gemma", "none")
        context.save_for_backward(hidden, weight)
        context.constants = epsilon, offset + 0.05 * (liger_kernel.fault == "wrong")
        context.in_place = in_place
        return normed(hidden, weight, *context.constants)

    @staticmethod
    def backward(context, outer):
        note("norm", "backward")
        leaves = [own.detach().requires_grad_() for own in context.saved_tensors]
        with torch.enable_grad():
            hidden, weight = torch.autograd.grad(normed(*leaves, *context.constants), leaves, outer)
        return outer.contiguous().data.copy_(hidden) if context.in_place else hidden, weight, *[None] * 5
