"""A conv net on W×H×128 images that each have another size."""
