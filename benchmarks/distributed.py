"""Measure one rank's time, bytes sent and memory in `numbasht.torch.distributed`, beside torch-harmonics'.

    python benchmarks/distributed.py cpu 4x1 2x2 1x4        # real ranks, on gloo
    python benchmarks/distributed.py cuda 2x4 8x8 --alone   # the first rank's own work, with no exchange made

A mesh is polar ranks x azimuth ranks. A step is an analysis and a synthesis of float32 maps, and the backward
pass of both. Times are medians of warm steps, and each figure is the largest of any rank that ran. Memory is
the peak of a step on a GPU, tables included, and the growth of the process's peak on a CPU.
On real ranks, torch-harmonics needs a PyTorch whose gloo has `all_to_all`, as that of 2.13 has.
"""

from __future__ import annotations

import argparse
import math
import os
import resource
import tempfile
import time
from collections import Counter
from typing import Any

import hardware
import numpy as np
import torch
import torch.distributed as dist
import torch_harmonics.distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

import numbasht.torch.distributed

LIBRARIES = {"numbasht": numbasht.torch.distributed, "torch-harmonics": torch_harmonics.distributed}


def count_bytes_sent(skips_exchanges: bool) -> Counter[Any]:
    """Wrap the collectives of both libraries. They add up what they send to other ranks, by group."""
    counts: Counter[Any] = Counter()

    def counted(name: str) -> Any:
        collective = getattr(dist, name)

        def call(output: Any, source: Any, *args: Any, **options: Any) -> Any:
            group = options.get("group") or args[-1]
            if name == "all_gather":
                blocks = [source] * group.size()
            else:
                blocks = source.split(args[1]) if name == "all_to_all_single" else source
            counts[group] += sum(block.nbytes for rank, block in enumerate(blocks) if rank != group.rank())
            return None if skips_exchanges else collective(output, source, *args, **options)

        return call

    for name in "all_to_all_single", "all_to_all", "reduce_scatter", "all_gather":
        setattr(dist, name, counted(name))
    return counts


def peak_host_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(library: str, mesh: tuple[int, int], lmax: int, options: argparse.Namespace) -> list[float]:
    """Return this rank's milliseconds for a step, and its MB: sent, sent in the polar group, and held."""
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
    return [
        1e3 * np.median(times[1:]),
        options.counts.total() / 1e6,
        options.counts[groups[0]] / 1e6,
        memory / 1e6,
    ]


def run_rank(rank: int, case: tuple[Any, ...], options: argparse.Namespace, folder: str) -> None:
    library, mesh, lmax = case
    ranks = math.prod(mesh)
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    torch.set_num_threads(threads)
    numbasht.set_num_threads(threads)
    if options.alone:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    else:
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks)
    figures = torch.tensor(measure(library, mesh, lmax, options))
    if not options.alone:
        dist.all_reduce(figures, dist.ReduceOp.MAX)
    if rank == 0:
        text = "{} × {}, lmax {}, {}: {:.4g} ms, {:.4g} MB sent ({:.4g} in the polar group), {:.0f} MB held"
        print(text.format(*mesh, lmax, library, *figures.tolist()), flush=True)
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
    parser.add_argument("--alone", action="store_true", help="count the bytes, but start no other rank")
    options = parser.parse_args()
    if options.device == "cuda" and not options.alone:
        parser.error("cuda needs --alone, as real ranks are started only on the CPU")
    options.counts = count_bytes_sent(skips_exchanges=options.alone)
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
        with tempfile.TemporaryDirectory() as folder:
            if options.device == "cuda":
                numbasht.clear_cache()
                run_rank(0, case, options, folder)
            else:
                processes = 1 if options.alone else math.prod(case[1])
                arguments = case, options, folder
                torch.multiprocessing.start_processes(run_rank, arguments, processes, start_method="fork")


if __name__ == "__main__":
    main()
