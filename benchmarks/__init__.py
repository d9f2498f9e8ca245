"""Benchmarks. Run each from the checkout, as `python -m benchmarks.NAME`; docs/benchmarks.md has the results."""
