from workbench._files import write_file as write

__all__ = ["write"]
