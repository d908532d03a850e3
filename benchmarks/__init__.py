"""The measurements behind the docs: `python -m benchmarks`, and the two `masked_` modules."""
