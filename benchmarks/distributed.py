"""Measure one rank's time, bytes sent and memory in `numbasht.torch.distributed`, beside torch-harmonics'.

    python benchmarks/distributed.py cpu 4x1 2x2 1x4     # real ranks, on gloo
    python benchmarks/distributed.py cuda 2x4 8x8        # the first rank alone, whose exchanges send nothing

A mesh is polar ranks x azimuth ranks. A step is an analysis and a synthesis of float32 maps, and the backward
pass of both. Times are medians of warm steps, and each figure is the largest of any rank that ran. Memory is
the peak of a step on a GPU, tables included, and the growth of the process's peak on a CPU.
"""

from __future__ import annotations

import argparse
import math
import os
import resource
import tempfile
import time
from typing import Any

import hardware
import numpy as np
import torch
import torch.distributed as dist
import torch_harmonics.distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import numbasht.torch.distributed

LIBRARIES = {"numbasht": numbasht.torch.distributed, "torch-harmonics": torch_harmonics.distributed}


def count_bytes_sent() -> list[int]:
    """Wrap the collectives that either library calls. Each call adds what it sends to other ranks."""
    counts = []

    def counted(name: str) -> Any:
        collective = getattr(dist, name)

        def call(output: Any, source: Any, *args: Any, **options: Any) -> Any:
            group = options.get("group") or args[-1]
            if name == "all_gather":
                blocks = [source] * group.size()
            else:
                blocks = source.split(args[1]) if name == "all_to_all_single" else source
            counts.append(sum(block.nbytes for rank, block in enumerate(blocks) if rank != group.rank()))
            return collective(output, source, *args, **options)

        return call

    for name in "all_to_all_single", "all_to_all", "reduce_scatter", "all_gather":
        setattr(dist, name, counted(name))
    return counts


def peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(library: str, mesh: tuple[int, int], lmax: int, options: argparse.Namespace) -> list[float]:
    """Return this rank's milliseconds for a step, and the megabytes that it sends and holds."""
    ranks = torch.arange(math.prod(mesh)).reshape(mesh)
    groups = [dist.new_subgroups_by_enumeration(lists.tolist())[0] for lists in (ranks.T, ranks)]
    torch_harmonics.distributed.init(*groups)
    on_gpu = options.device == "cuda"
    before = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() if on_gpu else peak_host_bytes()
    analysis, synthesis = (
        kind(options.nlat, options.nlon, lmax, lmax).to(options.device, torch.float32)
        for kind in (LIBRARIES[library].DistributedRealSHT, LIBRARIES[library].DistributedInverseRealSHT)
    )
    shape = options.channels, analysis.nlat_local, analysis.nlon_local
    x = torch.randn(shape, device=options.device, requires_grad=True)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(options.steps + 1):
        options.counts.clear()
        begin = time.perf_counter()
        torch.autograd.grad(synthesis(analysis(x)), x, x)
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - begin)
    if on_gpu:
        # numbasht's tables and workspace lie outside PyTorch's allocator.
        outside = before - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
        memory = torch.cuda.max_memory_allocated() + outside
    else:
        memory = peak_host_bytes() - before
    return [1e3 * np.median(times[1:]), sum(options.counts) / 1e6, memory / 1e6]


def report(library: str, mesh: tuple[int, int], lmax: int, figures: list[float]) -> None:
    text = "{} × {}, lmax {}, {}: {:.4g} ms, {:.4g} MB sent, {:.0f} MB held"
    print(text.format(*mesh, lmax, library, *figures), flush=True)


def run_on_gloo(rank: int, case: tuple[Any, ...], options: argparse.Namespace, folder: str) -> None:
    ranks = math.prod(case[1])
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    torch.set_num_threads(threads)
    numbasht.set_num_threads(threads)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    figures = torch.tensor(measure(*case, options))
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        report(*case, figures.tolist())
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument("meshes", nargs="+", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--nlat", type=int, default=721)
    parser.add_argument("--nlon", type=int, default=1440)
    parser.add_argument("--lmax", type=int, nargs="+", default=[360])
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    options.counts = count_bytes_sent()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.backends.cuda.matmul.allow_tf32 = True
    print(f"Hardware: {hardware.description()}", flush=True)
    # This loads the kernels before any memory is measured, and before the ranks are forked.
    torch.set_num_threads(1)
    for library in LIBRARIES.values():
        maps = torch.ones(2, 65, 128, device=options.device)
        analysis = library.DistributedRealSHT(65, 128, 32).to(options.device)
        library.DistributedInverseRealSHT(65, 128, 32).to(options.device)(analysis(maps))
    cases = [(name, mesh, lmax) for lmax in options.lmax for mesh in options.meshes for name in LIBRARIES]
    for case in cases:
        ranks = math.prod(case[1])
        if options.device == "cuda":
            numbasht.clear_cache()
            dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
            report(*case, measure(*case, options))
            dist.destroy_process_group()
        else:
            with tempfile.TemporaryDirectory() as folder:
                arguments = case, options, folder
                torch.multiprocessing.start_processes(run_on_gloo, arguments, ranks, start_method="fork")


if __name__ == "__main__":
    main()
