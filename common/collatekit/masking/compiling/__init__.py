"""`compile=True`: trace the model together with its masks, and compile the graph.

`torch.compile` can't follow the engine, which keeps the sizes in Python objects. So the engine runs
once under `make_fx`, and `torch.compile` gets the plain torch calls that its rules have made.

    compiler.py      finds or makes the graph for a call, or else runs the call uncompiled
    inputs.py        splits a call into the graph's inputs and a key to cache the graph under
    tracing.py       traces the model, with the sizes of ../symbolic_sizes.py
    side_effects.py  stops the trace of a model that does something which a graph would leave out
    guards.py        notices when a global or a config that a graph has built in changes
"""

from .compiler import Compiler

# A stored wrapper names `masking.compiling.Compiler`.
__all__ = ["Compiler"]
