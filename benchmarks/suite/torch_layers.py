"""The layers of `numbasht.torch` beside torch-harmonics' own, on the batches of a neural operator."""

from __future__ import annotations

import importlib

from .cases import synchronised
from .transforms import BACKENDS, sized


class TorchLayers:
    """Float32 maps of nlat × 2 nlat on a Gaussian grid: 256 of 32 rings, or as many pixels in larger ones."""

    param_names = ("nlat", "layer", "library", "backend")
    params = (
        sized(32, 256),
        sized("RealSHT", "InverseRealSHT"),
        ["numbasht.torch", "torch_harmonics"],
        BACKENDS,
    )
    timeout = 600

    def setup(self, nlat: int, layer: str, library: str, backend: str) -> None:
        wait = synchronised(lambda: None, backend)
        try:
            import torch

            kind = getattr(importlib.import_module(library), layer)
        except ImportError as error:
            raise NotImplementedError(str(error)) from None
        if backend == "cuda" and not torch.cuda.is_available():
            raise NotImplementedError("this PyTorch was built without CUDA")
        self.layer, self.wait = kind(nlat, 2 * nlat, grid="legendre-gauss").to(backend, torch.float32), wait
        x = torch.randn((512 // nlat) ** 2, nlat, 2 * nlat, device=backend)
        self.x = (x if layer == "RealSHT" else x.view(torch.complex64)).requires_grad_()
        self.cotangent = torch.randn_like(self.layer(self.x))
        self.time_with_gradient()

    def time_transform(self, *values: object) -> None:
        self.layer(self.x.detach())
        self.wait()

    def time_with_gradient(self, *values: object) -> None:
        self.x.grad = None
        self.layer(self.x).backward(self.cotangent)
        self.wait()
