"""One runnable file per pattern: `python -m recipes.NAME`."""
