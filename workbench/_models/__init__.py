"""Model files and their runtimes. All of it works with no server running."""
