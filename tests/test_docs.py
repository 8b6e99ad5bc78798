"""Runs the examples in the README and docs/, page by page and in order."""

import doctest
import functools
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_trunc

pytestmark = pytest.mark.usefixtures("fast_compilation")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|pycon|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_doctest(text, names, source_name):
    """Returns the global names after the examples in `text` have run."""
    test = doctest.DocTestParser().get_doctest(text, names, source_name, source_name, 0)
    runner, messages = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE), []
    result = runner.run(test, out=messages.append, clear_globs=False)
    assert result.attempted
    assert not result.failed, messages[0]
    return test.globs


def run_examples(page, cli):
    """Returns the global names after all examples of `page` have run."""
    names = {}
    for language, text in EXAMPLE.findall(page.read_text("utf-8")):
        if language == "python":
            exec(text, names)
        elif language == "pycon":
            names = run_doctest(text, names, page.name)
        else:
            for run in text.replace("\\\n", "").split("$ jax-trunc ")[1:]:
                command, _, shown = run.partition("\n")
                assert cli(command)[1].split() == shown.split()
    return names


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_print_the_documented_output(page, cli, on_cpu):
    with jax.numpy_dtype_promotion("standard"):  # as users run them, and as optax requires
        names = run_examples(page, cli)
    if page.name == "block-formats.md":
        check_block_recipes(names["multiply"], names["compute_loss"])
        check_layer_recipe(names["run_layers"])
    if page.name == "quantize.md":
        check_training_recipes(**names)
        x = np.float32([0, -3, 1e-40, np.inf, np.nan])
        values, vjp = jax.vjp(jax.jit(names["simulate_float8"]), x)
        np.testing.assert_array_equal(
            [values, *vjp(x)], [[0, -3, 0, 448, np.nan], [0, -3, 0, *x[3:]]]
        )


@jax.numpy_dtype_promotion("standard")
def check_training_recipes(train, adamw, wrapped, update_average, **_):
    values = np.float32([0, -3, 1e-10, 1e-40, np.inf, np.nan])
    magnitudes = np.repeat(values[:, None], 200, 1)
    run = jax.jit(jax.vmap(train, (None, None, 0)), static_argnums=(0, 1))
    expected = run(adamw, "float32", magnitudes)
    np.testing.assert_allclose(run(wrapped, "bfloat16", magnitudes), expected, 0.02, 3e-4)

    def update(weights):
        return update_average(jnp.zeros(6, "bfloat16"), weights, jax.random.key(0))

    average, tangent = jax.jit(lambda x: jax.jvp(update, [x], [np.ones(6, "float32")]))(values)
    np.testing.assert_allclose(np.float32(average), values / 1000, 2**-7, 1e-38)
    np.testing.assert_allclose(np.float32(tangent), 0.001, 2**-8)


def check_block_recipes(multiply, compute_loss):
    multiply = jax.jit(multiply, static_argnums=(2, 3))
    compute_gradient = jax.jit(jax.grad(compute_loss))
    for value in (0, -3, 3 * 2.0**-100, np.inf):
        lhs, rhs = np.full((1, 40), value, "float32"), np.ones((40, 1), "float32")
        expected = np.nan if np.isinf(value) else 40 * value
        np.testing.assert_allclose(multiply(lhs, rhs, "nvfp4", 16), [[expected]], rtol=1e-6)
        gradient = compute_gradient(np.full((8, 64), value, "float32"))
        assert np.isfinite(gradient).all() == np.isfinite(value)


def check_layer_recipe(run_layers):
    quantize = functools.partial(jax_trunc.quantize_blocks, format="nvfp4")
    compute_gradient = jax.jit(
        lambda layers, x: jax.grad(lambda x: run_layers(jax.vmap(quantize)(layers), x).sum())(x)
    )
    for value in (0, -3, 1e-10, np.inf):
        layers = np.float32([np.diag([value] * 32), np.eye(32) * 1e6])
        gradient = compute_gradient(layers, np.ones(32, "float32"))
        np.testing.assert_allclose(gradient, np.nan if np.isinf(value) else value * 1e6, 1e-6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", sorted(set(jax_trunc.__all__) - {"trunc_p"}))
def test_docstring_has_every_section_and_its_example_runs(name, on_cpu):
    public = {name: getattr(jax_trunc, name) for name in jax_trunc.__all__}
    docstring = inspect.getdoc(public[name])
    sections = ["Args", "See also", "Examples"] + ["Returns"] * inspect.isfunction(public[name])
    assert [section for section in sections if f"\n{section}:\n" not in docstring] == []
    with jax.numpy_dtype_promotion("standard"):
        run_doctest(docstring, {"jax": jax, "jnp": jnp, "optax": optax, **public}, name)
