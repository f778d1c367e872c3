"""Predicts what a config would do, by driving the server's own batcher on a virtual clock.

`profiling` times the model and `calibration` the server around it. `engine` simulates with those
costs, `outcome` turns its events into figures, and `ranges` says how far those may be off.
`simulator` and `stepping` are what the user holds. `pipeline_engine` extends the engine to
ensembles, and the `stream_` modules extend the engine, the timing and the stepper to models that
stream.
"""
