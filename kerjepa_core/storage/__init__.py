"""The files of a run directory: writing, validating and reading them."""
