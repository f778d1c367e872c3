"""Adds a model to a repository, for `server.add` and `workbench convert`.

`sources.py` and `convert.py` choose one of the `importers`. `publisher.py` has it write the model's
files, checks them, and makes them the next version. A function has no files: see `functions.py`.
"""
