"""Keeps the C library from giving each large tensor's memory back to the system."""

_LARGE_BLOCK = 8 << 20


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that the process has freed, so this frees a large one.

    Otherwise each request of a few hundred kilobytes gets new pages, and the system takes longer to
    clear them than the server takes to answer. The block is never touched, so it costs nothing.
    """
    bytes(_LARGE_BLOCK)
