"""The vector registers that kernels are compiled for."""

import pytest

from numbasht._compiler import simd


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("arm64-apple-darwin24.0.0", "", (2, 32)),
        ("aarch64-unknown-linux-gnu", "+neon", (2, 32)),
        ("x86_64-pc-windows-msvc", "+avx,-avx512f", (4, 16)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx512f", (8, 32)),
        ("x86_64-unknown-linux-gnu", "", (2, 16)),
    ],
)
def test_each_processor_gets_its_registers(monkeypatch, triple, features, expected):
    monkeypatch.setattr(simd.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(simd.config, "CPU_FEATURES", features)
    assert simd.host_registers.__wrapped__() == expected
