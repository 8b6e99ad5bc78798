"""What released versions wrote still opens, and their JSON keys keep their meaning."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file
from support import assert_same_bits

import jax_trunc as jt
from jax_trunc.testing.block_oracle import CODE_DTYPES, compute_expected_blocks

pytestmark = pytest.mark.usefixtures("fast_compilation")

RELEASED = Path(__file__).parent / "released"
OUTPUTS = json.loads((RELEASED / "outputs.json").read_text("utf-8"))


@pytest.mark.parametrize("command", OUTPUTS)
def test_command_on_released_files_returns_the_released_fields(cli, command):
    shutil.copytree(RELEASED, Path(), dirs_exist_ok=True)
    fields = json.loads(cli(f"{command} --json")[1])
    assert {key: fields[key] for key in OUTPUTS[command]} == OUTPUTS[command]


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_released_block_bytes_keep_their_values(format):
    tensors = load_file(RELEASED / "blocks.safetensors")
    prefix, x = f"{format}.", tensors["x"]
    arrays = {
        name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)
    }
    values = arrays.pop("values")
    loaded = jt.QuantizedArray(**arrays, format=format, block_shape=(16,), shape=x.shape)
    assert_same_bits(jt.dequantize_blocks(loaded), values)
    # The changelog's arguments restore the bytes. Other tests tie quantize_blocks to the oracle.
    expected = compute_expected_blocks(
        x, format, (16,), scale_rule="floor" if "mx" in format else "amax"
    )
    for pair in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected[:4]), strict=True):
        assert_same_bits(*pair)


def load_pickle(template):
    return pickle.loads((RELEASED / "quantized.pickle").read_bytes())


def load_orbax_checkpoint(template):
    import orbax.checkpoint

    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(RELEASED / "orbax", template)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")
@pytest.mark.parametrize("load", [load_pickle, load_orbax_checkpoint])
def test_released_quantized_arrays_load_and_exported_program_accepts_them(load, on_cpu):
    tensors = load_file(RELEASED / "blocks.safetensors")
    current = {f: jt.quantize_blocks(tensors["x"], f, block_shape=16) for f in ("nvfp4", "uint4")}
    loaded = load(jax.tree.map(jax.numpy.zeros_like, current))
    jax.tree.map(assert_same_bits, loaded, current)
    program = jax.export.deserialize(bytearray((RELEASED / "dequantize.exported").read_bytes()))
    for tree in (loaded, current):
        returned, values = program.call(tree)
        for format, quantized in tree.items():
            dequantized = map(jt.dequantize_blocks, (quantized, returned[format]))
            for actual in (values[format], *dequantized):
                assert_same_bits(actual, tensors[f"{format}.values"])
