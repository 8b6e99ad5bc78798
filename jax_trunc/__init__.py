"""Exact, fast rounding for JAX, modelled on Ascend C's Trunc and its family."""

import importlib
from typing import TYPE_CHECKING

from . import tiling as tiling

__version__ = "0.4.0"

if TYPE_CHECKING:
    from . import lowering as lowering
    from . import testing as testing
    from ._block_scaling import *
    from ._optimizer import *
    from ._primitives.rounding import trunc_p as trunc_p
    from ._quantization import *
    from ._quantized_array import *
    from ._rounding import *
    from ._trees import *
    from .lowering.formats.float_format import *
else:
    # Names load on first use, so that planning and verifying never wait for JAX to import.
    _LAZY_ATTRIBUTE_MODULES = {
        name: module
        for module, names in {
            "._block_scaling": "dequantize_blocks fake_quantize_blocks quantize_blocks",
            "._optimizer": "wrap_optimizer",
            "._primitives.rounding": "trunc_p",
            "._quantization": "cast dequantize fake_cast fake_quantize quantize",
            "._quantized_array": "QuantizedArray",
            "._rounding": " ".join(tiling.OPS),
            "._trees": "apply_updates cast_tree",
            ".lowering.formats.float_format": "FloatFormat",
        }.items()
        for name in names.split()
    }
    _SUBMODULES = ("lowering", "testing", "tiling")
    __all__ = sorted(_LAZY_ATTRIBUTE_MODULES)

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f".{name}", __name__)
        if name not in _LAZY_ATTRIBUTE_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(
            importlib.import_module(_LAZY_ATTRIBUTE_MODULES[name], __name__), name
        )
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_LAZY_ATTRIBUTE_MODULES, *_SUBMODULES, "__version__"]
