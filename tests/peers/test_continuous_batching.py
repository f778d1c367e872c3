"""The course's language model, with its stand-in network, runs unchanged on both servers."""

import re
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from tests.course.course import NOTEBOOKS, read
from tests.peers.servers import both

[LESSON] = [path for path in NOTEBOOKS if path.stem.startswith("10-")]
LENGTHS = {f"prompt number {number}": [3, 40, 1, 7][number % 4] for number in range(12)}


@pytest.fixture(scope="module")
def lesson(peers, tmp_path_factory):
    """Both servers on the repository that the notebook writes, and the answers to expect."""
    folder, cells = tmp_path_factory.mktemp("lesson"), [cell.source for cell in read(LESSON).cells]
    for source in cells:
        if written := re.match(r"%%writefile language-models/(\S+)\n(.*)", source, re.DOTALL):
            (folder / written[1]).write_text(written[2])
    [serving] = [source for source in cells if "wb.serve(" in source]
    network = str(folder / "stand_in.py")
    storing = serving.partition("server = wb.serve(")[0]
    exec(f"import shutil\n{storing}", {"folder": folder, "network": network})
    generate = runpy.run_path(network)["generate"]
    with both(peers, folder / "repository") as servers:
        yield servers, [generate(*each) for each in LENGTHS.items()]


@pytest.mark.parametrize("name", ["one_at_a_time", "static", "continuous"])
def test_both_servers_write_the_expected_text(lesson, name):
    servers, expected = lesson
    for server in servers:
        with wb.connect(f"grpc://{server.grpc}") as connection, ThreadPoolExecutor(12) as clients:
            streams = [
                connection[name].stream({"prompt": [[prompt]], "max_tokens": [[length]]})
                for prompt, length in {"a client that leaves": 60, **LENGTHS}.items()
            ]
            next(streams[0])
            streams[0].close()
            texts = clients.map(lambda s: b"".join(r["text"].item() for r in s), streams[1:])
            assert [text.decode() for text in texts] == expected
