"""Prefix forests, and packing sequences into them. The public names are in `treefold`."""

from treefold.forest._forest import Forest
from treefold.forest._pack import pack
from treefold.forest._packed import Packed

__all__ = ["Forest", "Packed", "pack"]
