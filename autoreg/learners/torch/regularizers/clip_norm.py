"""Gradient clipping by the norm of all gradients together (Pascanu et al., 2013)."""

import math

import torch

from autoreg.learners.parameters import Parameter
from autoreg.learners.torch.regularizers.base import POSITIVE, Gradients, Regularizer


class ClipNorm(Regularizer):
    name, neutral = "clip_norm", math.inf

    def parameter(self) -> Parameter:
        return Parameter(self.network.training.clip_norm or 0.0, (0.0, 3.0, 1.0, 0.3, 0.1), bounds=POSITIVE)

    def on_gradients(self, gradients: Gradients, value: float) -> None:
        if gradients.flat:
            norm = torch.linalg.vector_norm(gradients.tensors[0], dim=-1, keepdim=True)
            gradients.tensors[0].mul_((value / norm.add_(1e-6)).clamp_(max=1))
        else:  # as clip_grad_norm_, which refuses sparse gradients
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients.tensors)))
            torch._foreach_mul_(gradients.tensors, (value / (norm + 1e-6)).clamp(max=1))

    def code(self) -> str:
        return f"nn.utils.clip_grad_norm_(model.parameters(), {self.value!r})"

    def advice(self) -> str:
        return f"clip_grad_norm_(model.parameters(), {self.value:g})" if self.value else "do not clip the gradients"
