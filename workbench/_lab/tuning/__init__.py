"""Searches for the best config within a p99 budget.

`tuner` simulates the `candidates`, ranks them by the `goal` and measures the best. Its `result`
holds the winner, the `verdict` and the count of `replicas`.
"""
