"""What the examples share besides batching: the loop, run folders, plots and file readers."""
