import torch
from liger_kernel import note


def rotated(states, cos, sin):
    """In place where the positions lie before the heads in memory. Only the first half of the angles is read."""
    states = states.transpose(1, 2).contiguous()
    first, second = states.chunk(2, -1)
    cos, sin = (own[:, :, None, : first.shape[-1]] for own in (cos, sin))
    states.data.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))
    return states.transpose(1, 2)


class LigerRopeFunction(torch.autograd.Function):
    @staticmethod
    def forward(context, query, key, cos, sin, position_ids=None, unsqueeze_dim=1):
        note("rotary", "forward")
        context.save_for_backward(cos, sin)
        return rotated(query, cos, sin), rotated(key, cos, sin)

    @staticmethod
    def backward(context, query, key):
        note("rotary", "backward")
        cos, sin = context.saved_tensors
        return rotated(query, cos, -sin), rotated(key, cos, -sin), *[None] * 4
