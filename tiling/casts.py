"""The dtype pairs and rounding modes of Ascend C's `Cast`, per target."""

from .operations import RoundingMode
from .targets import Target

# CAST_NONE rounds like CAST_RINT wherever precision is lost.
CAST_MODES = {
    "CAST_RINT": RoundingMode.ROUND,
    "CAST_FLOOR": RoundingMode.FLOOR,
    "CAST_CEIL": RoundingMode.CEIL,
    "CAST_ROUND": RoundingMode.ROUND_AWAY,
    "CAST_TRUNC": RoundingMode.TRUNC,
    "CAST_ODD": RoundingMode.ODD,
    "CAST_NONE": RoundingMode.ROUND,
}

_Modes = tuple[str, ...]
_CastTable = dict[tuple[str, str], _Modes]

_USUAL = ("CAST_RINT", "CAST_FLOOR", "CAST_CEIL", "CAST_ROUND", "CAST_TRUNC")
_RINT, _NONE = ("CAST_RINT",), ("CAST_NONE",)


def _make_rows(source: str, destinations: str, modes: _Modes) -> _CastTable:
    return {(source, destination): modes for destination in destinations.split()}


_COMMON = {
    **_make_rows("float16", "int16 int32", _USUAL),
    **_make_rows("float16", "float32", _NONE),
    **_make_rows("bfloat16", "int32", _USUAL),
    **_make_rows("bfloat16", "float32", _NONE),
    **_make_rows("float32", "int16 int32 int64 bfloat16 float32", _USUAL),
    **_make_rows("float32", "float16", (*_USUAL, "CAST_ODD", *_NONE)),
}
_ATLAS_A2 = _COMMON | _make_rows("float16", "int4 int8 uint8", _USUAL + _NONE)
_CAST_TABLES = {
    "ascend310p": {
        **_make_rows("float16", "int4 float32", _NONE),
        **_make_rows("float16", "int8 uint8", _USUAL[1:] + _NONE),
        **_make_rows("float16", "int16", _RINT),
        **_make_rows("float16", "int32", _USUAL),
        **_make_rows("float32", "float16", ("CAST_ODD", *_NONE)),
        **_make_rows("float32", "int32", _USUAL),
    },
    "ascend310b": _COMMON | _make_rows("float16", "int8 uint8", _USUAL + _NONE),
    "ascend910b": _ATLAS_A2,
    "ascend910_93": _ATLAS_A2,
    "ascend950": {
        **_COMMON,
        **_make_rows("float16", "int4 int8 uint8 bfloat16", _USUAL),
        **_make_rows("bfloat16", "float4_e2m1fn float16", _USUAL),
        **_make_rows("float32", "float8_e4m3fn float8_e5m2", _RINT),
        **_make_rows("float64", "bfloat16 float32", _USUAL),
        **_make_rows("float64", "int32 int64", ("CAST_TRUNC",)),
        **_make_rows("float8_e4m3fn", "float32", _NONE),
        **_make_rows("float8_e5m2", "float32", _NONE),
        **_make_rows("float4_e2m1fn", "bfloat16", _NONE),
    },
}


def check_cast(target: Target, source: str, destination: str, mode: str | None = None) -> None:
    """Raises unless `target` has this `Cast`. A target without a published table has them all.

    Args:
        mode: A key of `CAST_MODES`, a `RoundingMode`, or None for any.
    """
    table = _CAST_TABLES.get(target.name)
    if table is None:
        return
    if (source, destination) not in table:
        by_source: dict[str, list[str]] = {}
        for pair in table:
            by_source.setdefault(pair[0], []).append(pair[1])
        pairs = "; ".join(f"{name} to {', '.join(names)}" for name, names in by_source.items())
        raise ValueError(
            f"{target.name} has no Cast from {source} to {destination}; it has {pairs}"
        )
    modes = table[source, destination]
    if mode is not None and not any(mode in (name, CAST_MODES[name]) for name in modes):
        choices = ", ".join(f"{CAST_MODES[name]} ({name})" for name in modes)
        raise ValueError(
            f"{target.name} has no mode {mode} for a Cast from {source} to {destination}; "
            f"use {choices}"
        )
