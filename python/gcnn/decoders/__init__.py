"""A model inside a speech decoder: `PyctcdecodeLM` for pyctcdecode, and `FlashlightLM` for flashlight-text.

Both work with models of words, subwords or characters, and each needs only its own library.
"""

from typing import TYPE_CHECKING

from ._pyctcdecode import PyctcdecodeLM, load_pyctcdecode

__all__ = ["FlashlightLM", "PyctcdecodeLM", "load_pyctcdecode"]

if TYPE_CHECKING:
    from ._flashlight import FlashlightLM
else:

    def __getattr__(name: str) -> object:
        """Imports flashlight-text when it is first needed, since its class is the base of ours."""
        if name == "FlashlightLM":
            from ._flashlight import FlashlightLM

            return FlashlightLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
