"""Benchmarks. This file keeps the `benchmarks` package that Opacus installs from hiding them."""
