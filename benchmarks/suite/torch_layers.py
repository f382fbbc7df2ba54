"""The layers of `numbasht.torch` beside torch-harmonics' and Anemoi's, on the batches of weather models."""

from __future__ import annotations

from typing import Any

from numbasht import grids

from .cases import imported, synchronised
from .transforms import BACKENDS, sized


def torch_for(backend: str) -> Any:
    torch = imported("torch")
    if backend == "cuda" and not torch.cuda.is_available():
        raise NotImplementedError("this PyTorch was built without CUDA")
    return torch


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
        torch = torch_for(backend)
        kind = getattr(imported(library), layer)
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


class OctahedralRoundTrip:
    """Synthesis and analysis of 400 float32 fields on the octahedral grid of N rings a hemisphere, at L = N.

    Anemoi's layers need only PyTorch: `pip install --no-deps anemoi-models`.
    """

    param_names = ("N", "library", "backend")
    params = (sized(32, 160, 320, 640, 1280), sized("numbasht", "anemoi"), BACKENDS)
    timeout = 1800

    def setup(self, N: int, library: str, backend: str) -> None:
        if backend == "cpu" and N > 320:
            raise NotImplementedError("too slow to be worth it")
        torch, grid = torch_for(backend), grids.octahedral(N)
        if library == "anemoi":
            anemoi = imported("anemoi.models.layers.spectral_helpers")
            northern_lengths = list(range(20, 20 + 4 * N, 4))
            arguments = (
                northern_lengths + northern_lengths[::-1],
                N - 1,
                backend == "cuda",
            )  # Its CUDA graphs.
            layers = (
                anemoi.InverseSphericalHarmonicTransform(*arguments),
                anemoi.SphericalHarmonicTransform(*arguments),
            )
        else:
            ours = imported("numbasht.torch")
            options = {"lmax": N, "grid": grid, "norm": "four-pi", "csphase": False}
            layers = ours.InverseRealSHT(**options), ours.RealSHT(**options)
        synthesis, analysis = (layer.to(backend, torch.float32) for layer in layers)
        coefficients = analysis(torch.randn(400, *grid.shape, device=backend))
        self.call = synchronised(lambda: analysis(synthesis(coefficients)), backend)
        torch.testing.assert_close(self.call(), coefficients, rtol=0, atol=1e-3 * coefficients.abs().max())

    def time_round_trip(self, N: int, library: str, backend: str) -> None:
        self.call()
