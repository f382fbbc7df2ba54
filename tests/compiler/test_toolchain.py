"""Building kernels with CUDA packages that do not match, and what is said when that fails."""

import pytest
from numba import types

from numbasht._compiler import cuda as compiler
from numbasht._compiler import supply, workers
from numbasht._compiler.binding import Kernel
from numbasht._compiler.language import compiles
from tests.helpers.scripts import need_cuda_extra, run_script

need_cuda_extra()


def ptx(version, instruction="ret;"):
    return (
        f".version {version}\n.target sm_90\n.address_size 64\n.visible .entry probe() {{ {instruction} }}\n"
    )


def test_ptx_from_a_newer_nvvm_than_the_linker(capfd):
    assert compiler.assemble(ptx("9.9"), "probe", (9, 0)).cubin.startswith(b"\x7fELF")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("version", ["8.0", "9.9"])
def test_the_linkers_errors_quote_its_log(version):
    with pytest.raises(compiler.LinkError, match=r"(?s)nvJitLink 1\d\.\d+ failed on probe.*teleport"):
        compiler.assemble(ptx(version, "teleport;"), "probe", (9, 0))


def test_a_card_that_the_linker_does_not_know():
    with pytest.raises(compiler.LinkError, match="failed on probe for sm_990"):
        compiler.assemble(ptx("8.0"), "probe", (99, 0))


def unsupported():
    pass


@compiles(unsupported, types.void)
def _unsupported(context, builder, signature, args):
    builder.fence("acquire")


def test_nvvms_errors_quote_its_log():
    def faulty():
        return lambda args: unsupported()

    with pytest.raises(compiler.CompileError, match=r"(?s)NVVM failed on faulty.*fence"):
        compiler.compile_kernel(Kernel(faulty), compiler._Trial(None), compiler.Bounds(32, 1), (9, 0))


def test_compiling_changes_no_other_package_and_needs_no_cuda_target_of_numbas():
    script = """
        import sys, numpy
        from numbasht._compiler import cuda

        before = dict(vars(numpy))
        cuda.trial_build((9, 0)).run()
        changed = [name for name, value in vars(numpy).items() if before.get(name) is not value]
        print([name for name in changed if f"numpy.{name}" not in sys.modules], "numba.cuda" in sys.modules)
    """
    assert run_script(script) == "[] False\n"


def test_a_trial_is_remembered_for_its_own_packages_alone(monkeypatch, tmp_path):
    def broken(*arguments):
        raise ImportError("broken")

    monkeypatch.setenv("NUMBASHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "affordable", int)
    assert supply.driver_needed((9, 0)) == compiler.linker_major()
    monkeypatch.setattr(compiler, "compile_kernel", broken)
    assert supply.driver_needed((9, 0)) == compiler.linker_major()
    with pytest.raises(ImportError, match="broken"):
        supply.driver_needed((12, 0))
    monkeypatch.setitem(compiler._toolchain(), "nvidia-nvjitlink", "13.0.0")
    with pytest.raises(ImportError, match="broken"):
        supply.driver_needed((9, 0))
