"""The plumbing beneath the public modules. It imports nothing from them, and is no API."""
