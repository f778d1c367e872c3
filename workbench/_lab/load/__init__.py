"""Sends load to a model from another process, and measures it.

`jobs` has what the user holds, `runner` makes one measurement, and `observation` works out its
figures. `generator`, `senders`, `settling` and `messages` run in the other process.
"""
