"""Where a server keeps the files that end with it."""

# None is the system's temporary folder. A server's own process is killed and cannot tidy up, so
# there this is a folder that the kernel removes.
parent: str | None = None
