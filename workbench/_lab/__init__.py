"""Tools that measure a served model.

Nothing is imported here, so that the load generator's process starts without NumPy.
"""
