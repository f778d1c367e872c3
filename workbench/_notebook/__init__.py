"""The magics and the panels."""
