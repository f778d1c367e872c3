"""What the tests of each framework's backend do alike."""

from concurrent.futures import ThreadPoolExecutor

from workbench._cli import main

# Only a full batch runs, so the test decides what is batched together and the clock does not.
FULL_BATCHES = """
max_batch_size: 4
dynamic_batching { preferred_batch_size: [ 4 ] max_queue_delay_microseconds: 200000000 }
instance_group { kind: KIND_CPU count: 1 }
"""


def tensor(side, name, dims, datatype="FP32", more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {more} }}\n'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def version_folder(server, config=None, name="m"):
    folder = server.repository / name / "1"
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder.parent / "config.pbtxt").write_text(config)
    return folder


def at_once(model, requests):
    """A future for each request, all done."""
    with ThreadPoolExecutor(len(requests)) as pool:
        return [pool.submit(model.infer, request) for request in requests]


def in_one_batch(model, requests):
    def executions():
        return model.statistics()["model_stats"][0]["execution_count"]

    before = executions()
    results = [future.result() for future in at_once(model, requests)]
    assert executions() == before + 1
    return results


def inspected(server, name="m"):
    """The model, loaded with the config that `workbench inspect` writes for it."""
    folder = str(server.repository / name)
    assert main(["inspect", folder, "-o", folder]) == 0
    return server.load(name)
