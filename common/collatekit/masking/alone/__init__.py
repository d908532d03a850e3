"""`alone=`: run chosen modules one sample at a time, unpadded, inside a batched model."""
