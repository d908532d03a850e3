"""A regression model on sparse records that are nested tuples."""
