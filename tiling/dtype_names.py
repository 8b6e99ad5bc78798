"""The names that C, NumPy and Ascend C give to dtypes."""

import re

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "bf16": "bfloat16",
    "int": "int32",
    "uint": "uint32",
    "int4b": "int4",
    "fp4x2_e2m1": "float4_e2m1fn",
}


def canonicalize_dtype_name(dtype: object) -> str:
    """Returns NumPy's name for a dtype or any usual spelling. `float` and `int` have 32 bits."""
    text = str(getattr(dtype, "__name__", dtype))
    name = re.sub(r"^(dt_|acl_|torch\.|np\.|jnp\.)|_t$", "", text.strip().lower())
    if re.fullmatch(r"fp?8_e4m3", name):
        raise ValueError(
            f"{text!r} is ambiguous; use float8_e4m3fn (Ascend's fp8_e4m3fn_t, without infinity) "
            "or float8_e4m3 (IEEE-style)"
        )
    return re.sub(r"^fp?(?=\d)", "float", _ALIASES.get(name, name))


def parse_bit_width(name: str) -> int:
    """Returns the width of the dtype with this canonical name."""
    match = re.fullmatch(r"(?:b?float|u?int)(2|4|8|16|32|64)(?:_e\d\w+)?", name)
    if match is None:
        raise ValueError(f"unknown dtype {name!r}; use a name such as half, int8 or float8_e4m3fn")
    return int(match[1])
