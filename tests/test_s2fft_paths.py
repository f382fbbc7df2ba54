"""s2fft's other modules under numbasht's name, and the table of what can stand in for its transforms."""

import inspect
import pickle
import re
from importlib import import_module

import numpy as np
import pytest

import numbasht
from numbasht._patching.s2fft_transforms import replacements
from numbasht.sampling import s2_samples, so3_samples
from numbasht.utils.signal_generator import generate_flm, generate_flmn
from tests.helpers.references import error
from tests.helpers.scripts import run_script

jax, s2fft = pytest.importorskip("jax"), pytest.importorskip("s2fft")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:s2fft", "ignore:Reality acceleration")

REPLACEMENTS = {module.__name__: functions for module, functions in replacements().items()}
REPLACEMENTS["s2fft"] = REPLACEMENTS["s2fft.transforms.spherical"] | REPLACEMENTS["s2fft.utils.rotation"]
L, N, NSIDE = 4, 2, 2
PATHS = [
    *(f"transforms.{name}" for name in ("spherical", "wigner", "c_backend_spherical")),
    *(f"precompute_transforms.{name}" for name in ("spherical", "wigner", "construct")),
    *(f"base_transforms.{name}" for name in ("spherical", "wigner")),
    "recursions.price_mcewen",
    "sampling.reindex",
    "utils.quadrature_jax",
]
NAMES = [(path, name) for path in PATHS for name in import_module(f"numbasht.{path}").__all__]
TRANSFORMS = [(path, name) for path, name in NAMES if "forward" in name or "inverse" in name]


@pytest.fixture(autouse=True)
def double_precision():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


def both(path, name):
    return (getattr(import_module(f"{package}.{path}"), name) for package in ("numbasht", "s2fft"))


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD}


def arguments_for(path, name, rng):
    """As far from the defaults as s2fft's function allows, for any of its parameters."""
    order = defaults(getattr(import_module(f"s2fft.{path}"), name))
    is_wigner, analyses = "wigner" in path, "forward" in name
    on_healpix = "healpy" in name or ("iter" in order and path != "transforms.spherical")
    sampling, spin = ("healpix", 0) if on_healpix else ("dh", 1)
    real = is_wigner or on_healpix
    if is_wigner:
        array = generate_flmn(rng, L, N, reality=True)
        array = numbasht.wigner.inverse(array, L, N, None, sampling, reality=True) if analyses else array
    else:
        array = generate_flm(rng, L, spin=spin, reality=real)
        array = numbasht.inverse(array, L, spin, NSIDE, sampling, reality=real) if analyses else array
    values = {next(iter(order)): array, "L": L, "N": N, "nside": NSIDE, "spin": spin, "reality": real}
    values |= {"sampling": sampling, "ssht_sampling": 2, "method": "numpy", "iter": 2, "_ssht_backend": 0}
    values["L_lower"] = 0 if "ssht" in name else 2
    if order.get("kernel") is not None:
        construct = import_module("s2fft.precompute_transforms.construct")
        build, size = (construct.wigner_kernel, N) if is_wigner else (construct.spin_spherical_kernel, spin)
        values["kernel"] = build(L, size, real, sampling, NSIDE, analyses)
    return {key: values.get(key, default) for key, default in order.items()}


def need_backend(name):
    """s2fft's C backends are other packages, which have no wheels for the newest Python."""
    for word, package in ("ssht", "pyssht"), ("healpy", "healpy"):
        if word in name:
            pytest.importorskip(package)


def from_s2fft(path, name, arguments):
    """Compiling a `_jax` or `_torch` function takes seconds, so its NumPy twin gets the same keywords."""
    twin = re.sub("_(jax|torch)$", "" if "transform" in name else "_numpy", name)
    function = getattr(import_module(f"s2fft.{path}"), twin)
    (source, array), *others = arguments.items()
    keywords = {key: value for key, value in others if key in defaults(function)}
    return np.asarray(
        function(**{source: jax.numpy.array(array) if "ssht" in name else array.copy()}, **keywords)
    )


@pytest.mark.parametrize(("path", "name"), TRANSFORMS)
def test_each_transform_is_s2ffts_by_position_and_by_keyword(path, name, rng):
    need_backend(name)
    (ours, theirs), arguments = both(path, name), arguments_for(path, name, rng)
    assert list(defaults(ours)) == list(defaults(theirs))
    assert defaults(ours) | {"method": None} == defaults(theirs) | {"method": None}
    expected, source = from_s2fft(path, name, arguments), next(iter(arguments))
    if "kernel" in arguments:
        arguments["kernel"] = None  # as numbasht's own `construct` gives it
    kind = jax.Array if re.search("jax|ssht|healpy", name) else np.ndarray
    if "torch" in name:
        torch = pytest.importorskip("torch")
        kind, arguments[source] = torch.Tensor, torch.from_numpy(arguments[source])
    for function, result_kind in (ours, type(arguments[source])), (REPLACEMENTS[f"s2fft.{path}"][name], kind):
        for result in function(*arguments.values()), function(**arguments):
            assert isinstance(result, result_kind)
            assert error(np.asarray(result), expected) < 1e-13


@pytest.mark.parametrize("path", ["transforms.wigner", "precompute_transforms.wigner"])
def test_a_replacement_has_s2ffts_default_method(path):
    kind = {"numpy": np.ndarray, "jax": jax.Array}[defaults(list(both(path, "inverse"))[1])["method"]]
    assert isinstance(REPLACEMENTS[f"s2fft.{path}"]["inverse"](np.ones((1, 1, 1)), 1, 1), kind)


def test_wigner_has_the_same_aliases_by_its_short_path():
    assert numbasht.wigner.__all__ == numbasht.transforms.wigner.__all__
    for name in set(numbasht.wigner.__all__) - {"forward", "inverse"}:
        assert getattr(numbasht.wigner, name) is getattr(numbasht.transforms.wigner, name)


@pytest.mark.parametrize("path", ["precompute_transforms.spherical", "base_transforms.spherical"])
def test_where_s2fft_drops_reality_for_a_spin_so_does_numbasht(path, rng):
    flm = generate_flm(rng, L, spin=1)
    for name in "inverse", "forward":
        ours, theirs = both(path, name)
        array = flm if name == "inverse" else numbasht.inverse(flm, L, 1)
        method = {"method": "numpy"} if "method" in defaults(theirs) else {}
        with pytest.warns(RuntimeWarning, match="needs spin 0"):
            found = ours(array, L, 1, reality=True)
        with pytest.warns(UserWarning, match="Reality acceleration"):
            assert error(found, theirs(array, L, 1, reality=True, **method)) < 1e-13


@pytest.mark.parametrize("name", numbasht.sampling.reindex.__all__)
def test_reindex(name, rng):
    ours, theirs = both("sampling.reindex", name)
    source, flm = next(iter(defaults(theirs))), generate_flm(rng, L, reality=True)
    layouts = {"flm_2d": flm, "flm_1d": s2_samples.flm_2d_to_1d(flm, L)}
    array = jax.numpy.asarray(layouts.get(source, s2_samples.flm_2d_to_hp(flm, L)))
    for found in ours(array, L), ours(**{source: array, "L": L}), jax.jit(ours, static_argnums=1)(array, L):
        assert isinstance(found, jax.Array)
        np.testing.assert_array_equal(found, theirs(array, L), strict=True)


@pytest.mark.parametrize("name", numbasht.utils.quadrature_jax.__all__)
@pytest.mark.parametrize("sampling", ["mwss", "healpix"])
def test_quadrature_jax(name, sampling):
    ours, theirs = both("utils.quadrature_jax", name)
    assert list(defaults(ours).items()) == list(defaults(theirs).items())
    found = ours(L, sampling, NSIDE)
    assert isinstance(found, jax.Array) and error(found, theirs(L, sampling, NSIDE)) < 1e-14


@pytest.mark.parametrize(("path", "name"), NAMES)
def test_each_name_is_one_of_s2ffts_and_pickles(path, name):
    ours, theirs = both(path, name)
    assert pickle.loads(pickle.dumps(ours)) is ours and b"paths" not in pickle.dumps(ours)
    if "precomputes" in name or "kernel" in name:
        assert ours(**defaults(theirs)) is None


def test_every_way_to_import_works_in_a_new_process_and_loads_no_framework():
    script = """
    import pickle, sys
    assert pickle.loads(bytes.fromhex(sys.argv[1]))([[1.0]], 1).shape == (1, 1)
    for path in sys.argv[2:]:
        parent, _, name = f"numbasht.{path}".rpartition(".")
        exec(f"import numbasht.{path}; from {parent} import {name}; from numbasht.{path} import *")
        assert eval(f"numbasht.{path}") is eval(name) is sys.modules[f"numbasht.{path}"]
    print(sorted({"jax", "torch", "s2fft"} & sys.modules.keys()))
    """
    stored = pickle.dumps(numbasht.precompute_transforms.spherical.inverse).hex()
    assert run_script(script, stored, *PATHS) == "[]\n"
    with pytest.raises(ModuleNotFoundError, match=r"numbasht\.transforms\.otf_recursions"):
        import_module("numbasht.transforms.otf_recursions")


def test_a_replacement_reads_its_arguments_as_the_installed_release_does(monkeypatch, rng):
    def forward(f, L, sampling="healpix", nside=2, method="numpy", iter=3, novelty=0):
        """As in s2fft 1.1, `iter` is for healpy's method alone."""

    monkeypatch.setattr(s2fft.transforms.spherical, "forward", forward)
    replacement, f = replacements()[s2fft.transforms.spherical]["forward"], rng.normal(size=48)
    assert np.array_equal(replacement(f, L, "healpix"), numbasht.forward(f, L, 0, 2, "healpix"))
    with pytest.raises(NotImplementedError, match="novelty"):
        replacement(f, L, novelty=1)


def test_a_transform_compiles_whole(rng):
    torch = pytest.importorskip("torch")
    inverse, flm = numbasht.transforms.spherical.inverse, torch.tensor(generate_flm(rng, L))
    compiled = torch.compile(lambda flm: inverse(flm, L, sampling="gl"), fullgraph=True, backend="eager")
    assert torch.equal(compiled(flm), inverse(flm, L, sampling="gl"))


@pytest.mark.parametrize(
    ("method", "kind"), [("numpy", np.ndarray), ("jax", jax.Array), ("jax_cuda", jax.Array)]
)
def test_a_replacement_gives_double_precision_in_the_library_of_the_method(method, kind, rng):
    f = rng.normal(size=(L, 2 * L - 1)).astype(np.float32)
    for array in f, jax.numpy.asarray(f):
        found = REPLACEMENTS["s2fft"]["forward"](array, L, jax.numpy.array(1), method=method)
        assert isinstance(found, kind)
        np.testing.assert_array_equal(found, numbasht.forward(f, L, 1, dtype=float), strict=True)


def test_the_replacements_for_jax_healpy_and_rotation(rng):
    need_backend("jax_healpy")
    flm, options = generate_flm(rng, L, reality=True), {"nside": NSIDE, "sampling": "healpix"}
    for name, arguments, more in (
        ("inverse", (flm, L), options | {"method": "jax_healpy"}),
        ("forward", (rng.normal(size=48), L), options | {"method": "jax_healpy"}),
        ("rotate_flms", (flm, L, (0.1, 0.2, 0.3)), {}),
    ):
        found, expected = (
            REPLACEMENTS["s2fft"][name](*arguments, **more),
            getattr(s2fft, name)(*arguments, **more),
        )
        assert (type(found), found.dtype) == (type(expected), expected.dtype)
        assert error(found, expected) < 1e-13


@pytest.mark.parametrize(
    ("options", "case"),
    [
        ({"spin": 1, "reality": True}, "reality=True with a spin"),
        ({"spin": L, "sampling": "gl"}, "a spin of L or more"),
        ({"method": "jax_ssht", "sampling": "gl", "L_lower": 2}, "L_lower as jax_ssht takes it"),
        ({"iter": -1}, "a negative iter"),
        ({"method": "jax_ssht"}, "SSHT's quadrature on mw"),
        (
            {"spin": 1, "method": "jax_healpy", "sampling": "healpix", "nside": NSIDE},
            "a spin with jax_healpy",
        ),
    ],
)
def test_a_valid_call_that_numbasht_cannot_serve_is_not_implemented(options, case, rng, runs):
    need_backend(options.get("method", ""))
    f = rng.normal(size=s2_samples.f_shape(L, options.get("sampling", "mw"), NSIDE))
    assert s2fft.forward(f, L, **options).shape == (L, 2 * L - 1)
    with pytest.raises(NotImplementedError, match=case):
        REPLACEMENTS["s2fft"]["forward"](f, L, **options)
    assert runs == []


def test_nor_is_a_mask_a_traced_spin_or_n_above_l():
    with pytest.raises(NotImplementedError, match="masked entries"):
        REPLACEMENTS["s2fft"]["forward"](np.ma.masked_equal(np.eye(L, 2 * L - 1), 1), L)
    with pytest.raises(NotImplementedError, match="traced spin"):
        jax.jit(lambda spin: REPLACEMENTS["s2fft"]["inverse_jax"](np.ones((L, 2 * L - 1)), L, spin))(1)
    with pytest.raises(NotImplementedError, match="N above L"):
        REPLACEMENTS["s2fft.transforms.wigner"]["forward"](np.ones(so3_samples.f_shape(2, 3)), 2, 3)


def test_a_call_that_s2fft_refuses_too_stays_an_error():
    with pytest.raises(ValueError, match="f must have shape"):
        REPLACEMENTS["s2fft"]["forward"](np.ones((2, 2)), L)
