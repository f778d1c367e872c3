"""The base of the backends whose scorer is a Java library.

A process can start a JVM only once, and the JVM takes over its signals, so each has its own.
"""

import faulthandler
from collections.abc import Iterator
from contextlib import contextmanager

from workbench._base.cpus import core_count
from workbench._base.errors import LoadError
from workbench._models.backends.arrays import ErrorIsolatingInstance
from workbench._models.backends.base import Instance, ModelSource, Placement
from workbench._models.backends.out_of_process import OutOfProcessBackend
from workbench._models.backends.tabular.table import TabularBackend

# An instance scores on one thread, but the JVM sizes its compiler's pool by the cores.
JVM_OPTIONS = ["-XX:+UseSerialGC", f"-XX:ActiveProcessorCount={core_count()}"]


class JavaBackend(TabularBackend, OutOfProcessBackend):
    def load(self, source: ModelSource, placement: Placement) -> Instance:
        return ErrorIsolatingInstance(super().load(source, placement))


@contextmanager
def starting_java() -> Iterator[None]:
    import jpype

    faulthandler.disable()  # the JVM uses SIGSEGV in its ordinary work
    try:
        yield
    except (jpype.JVMNotFoundException, FileNotFoundError):
        raise LoadError(
            "this model needs Java, and none was found; install one (on Debian or Ubuntu: "
            "apt-get install default-jre-headless), or set JAVA_HOME"
        ) from None
