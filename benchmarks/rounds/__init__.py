"""Whole rounds on loopback, with sites that train nothing. `make bench` runs them."""
