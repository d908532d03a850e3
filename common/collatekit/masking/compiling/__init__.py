"""`compile=True`: trace the model together with its masks, and compile the graph."""

from .compiler import Compiler

# A stored wrapper names `masking.compiling.Compiler`.
__all__ = ["Compiler"]
