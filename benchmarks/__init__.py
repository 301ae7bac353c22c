"""Benchmarks of zoogate against other libraries and servers. `make bench` runs them."""
