"""Find the torch call in which padding, or a batch mate, first reaches a sample's result.

`check_invariance` and the doctor both work like this:

1. Run each sample without padding, and record every torch call. These are the *references*.
2. Run the samples in one batch. Each value of a reference should turn up again in what the same
   line computes there. In float64 that doesn't happen by chance, so the layout needn't be known:
   batch-first, time-major, sorted, flattened and packed batches are all compared in this way.
3. Walk back from the output, through the calls whose values didn't turn up. A call that is wrong
   although its inputs are right is the leak.
"""

from .advice import describe
from .blame import find_leaks
from .calls import Trace
from .leak import Cause, Leak
from .recording import Recorder

__all__ = ["Cause", "Leak", "Recorder", "Trace", "describe", "find_leaks"]
