import torch
from liger_kernel import note


def gate_of(activation):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            note("gate", "forward")
            context.save_for_backward(gate.contiguous(), up.contiguous())
            return activation(gate) * up

        @staticmethod
        def backward(context, outer):
            note("gate", "backward")
            gate, up = (own.detach().requires_grad_() for own in context.saved_tensors)
            with torch.enable_grad():
                gradients = torch.autograd.grad(activation(gate) * up, (gate, up), outer)
            return tuple(own.data.copy_(gradient) for own, gradient in zip((gate, up), gradients, strict=True))

    return Gate


LigerSiLUMulFunction = gate_of(torch.nn.functional.silu)
