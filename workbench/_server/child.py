"""The program of a server's own process. It does nothing until the kernel calls."""

import faulthandler
import logging
import os
import signal
import socket
import sys

from workbench._base.files import TemporaryFolder
from workbench._models.backends.python.channel import Channel
from workbench._models.backends.python.stub import _die_with_server
from workbench._server.pipe import Answerer


def main() -> None:
    connection, lifeline, level = map(int, sys.argv[1:4])
    TemporaryFolder.default_parent = sys.argv[4]
    del sys.argv[1:]
    for descriptor in (connection, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_server(lifeline)
    faulthandler.enable(all_threads=False)  # a crash in native code then prints its line
    logging.getLogger("workbench").setLevel(level)
    channel = Channel(socket.socket(fileno=connection))
    Answerer(channel, lambda: os.killpg(0, signal.SIGKILL)).serve_forever()
