"""Benchmarks of graphpass against its peers, as ratios within one run."""
