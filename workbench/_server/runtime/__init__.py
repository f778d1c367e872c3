"""Loaded models: their instances, routes and swaps. Nothing here knows of sockets."""
