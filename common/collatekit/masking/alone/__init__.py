"""`alone=`: run chosen modules one sample at a time, unpadded, inside a batched model.

Some code can't run on a padded batch, such as a Python loop over a sample's length. The module that
holds it is called once for each sample, and the rest of the model stays batched:

    [3, 7, D], lengths 5 2 7  ->  forward([1, 5, D])  ->  [3, 7, E], lengths 5 2 7
                                  forward([1, 2, D])
                                  forward([1, 7, D])

    running.py             does the steps in order, and refuses a module that keeps state
    split_call.py          takes the call's arguments apart by sample
    finding_batch_dims.py  finds out which plain arguments have a row for each sample
    joining_outputs.py     makes one batch of the samples' outputs
"""
