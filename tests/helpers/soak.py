"""What the processes of `test_gpu_soak` run. Each library is imported only when its turn comes."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

# L, spin, nside, batch
PROBLEMS = [(16, 0, 8, ()), (24, 2, 8, (3,)), (64, 0, 32, ()), (33, -1, 12, ()), (96, 2, 48, ())]


def coefficients(number):
    L, _, _, batch = PROBLEMS[number]
    return np.random.default_rng(number).normal(size=(*batch, L, 2 * L - 1, 2)) @ [1, 1j]


def transform(name, number, array):
    import numbasht

    L, spin, nside, _ = PROBLEMS[number]
    return getattr(numbasht, name)(array, L, spin, nside, "healpix", "cuda")


def digest(values):
    return hashlib.sha256(values.tobytes()).hexdigest()


class Host:
    """NumPy arrays, which make numbasht start CUDA itself."""

    put = get = staticmethod(np.asarray)
    new_stream = nullcontext

    def check(self):
        self.get(transform("inverse", 0, self.put(coefficients(0))))


class Library:
    def check(self):
        """The library's own kernels still run."""
        values = self.put(np.arange(5.0))
        assert self.get(values + values).tolist() == [0, 2, 4, 6, 8]


class CuPy(Library):
    def __init__(self):
        import cupy

        self.put, self.get = cupy.asarray, cupy.asnumpy
        self.new_stream = lambda: cupy.cuda.Stream(non_blocking=True)
        self.held_bytes = cupy.get_default_memory_pool().total_bytes


class Torch(Library):
    def __init__(self):
        import torch

        self.put = lambda values: torch.tensor(values, device="cuda")
        self.get = lambda tensor: tensor.cpu().numpy()
        self.new_stream = lambda: torch.cuda.stream(torch.cuda.Stream())
        self.held_bytes = torch.cuda.memory_reserved


class Jax(Library):
    def __init__(self):
        import jax

        device = jax.devices("gpu")[0]
        self.put, self.get = lambda values: jax.device_put(values, device), np.asarray
        self.new_stream = nullcontext
        self.held_bytes = lambda: (device.memory_stats() or {}).get("bytes_in_use", 0)


LIBRARIES = {"torch": Torch, "cupy": CuPy, "jax": Jax, "numbasht": Host}


def start_in_order(names):
    """Prints a digest of the first problem's map for each library, after all have started and run."""
    started = []
    for name in names:
        started.append(LIBRARIES[name]())
        for library in started[::-1]:
            library.check()
    digests = []
    for library in started:
        digests.append(digest(library.get(transform("inverse", 0, library.put(coefficients(0))))))
        for other in started:
            other.check()
    print(json.dumps(digests))


def memory_in_use(libraries):
    from numbasht._devices.cuda import devices
    from numbasht._runtime import plans

    with (device := devices.open_device(None)):
        on_card = device.memory_bytes - device.free_bytes()
    pools = sum(library.held_bytes() for library in libraries if isinstance(library, Library))
    return {"cache": plans.cached_bytes(), "pools": pools, "card": on_card}


def soak(transforms):
    """Prints how many results had the first call's bits, and the memory in use early and at the end."""
    libraries, cases = [kind() for kind in LIBRARIES.values()], []
    for number in range(len(PROBLEMS)):
        flm = coefficients(number)
        f = transform("inverse", number, flm)
        for name, given, expected in ("inverse", flm, f), ("forward", f, transform("forward", number, f)):
            for library in libraries:
                array = library.put(given)
                library.get(array)  # so that the copy is complete before another stream reads it
                cases.append((library, name, number, array, expected.tobytes()))
    memory = []
    meeting = threading.Barrier(2, lambda: memory.append(memory_in_use(libraries)), timeout=120)

    def work(seed):
        same, count = 0, transforms // 2
        order = np.random.default_rng(seed).permutation(np.arange(count) % len(cases))
        streams = {library: library.new_stream() for library in libraries}
        try:
            for step, (library, name, number, array, expected) in enumerate(cases[at] for at in order):
                with streams[library]:
                    same += library.get(transform(name, number, array)).tobytes() == expected
                    if step % 50 == 0:
                        library.check()
                if step + 1 in (count // 5, count):
                    meeting.wait()
        except BaseException:
            meeting.abort()
            raise
        return same

    with ThreadPoolExecutor(2) as threads:
        outcomes = [threads.submit(work, seed) for seed in range(2)]
    failures = [outcome.exception() for outcome in outcomes if outcome.exception()]
    if failures:
        raise ExceptionGroup("a thread failed", failures)
    print(json.dumps({"same": sum(outcome.result() for outcome in outcomes), "memory": memory}))
