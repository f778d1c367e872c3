"""Small tables to learn from, and a way to send their rows as one batch of many requests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

X = np.random.default_rng(0).normal(size=(60, 3))
KIND = X.argmax(axis=1)
SPECIES = np.array(["élan", "cat", "dog"], object)[KIND]
AMOUNT = X @ [1.0, -2.0, 0.5]
COLOUR = np.where(X[:, 2] > 0, "grün", "red").astype(object)
COLUMNS = {"size": X[:, 0], "colour": COLOUR, "speed": X[:, 1]}
ROWS = 8


def place(server, name, filename):
    folder = server.repository / name / "1"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / filename


def first_rows(table):
    if isinstance(table, dict):
        return {name: np.array(column[:ROWS])[:, None] for name, column in table.items()}
    return table[:ROWS].copy()


def in_one_batch(model, inputs):
    """Each row's future, after the rows went as separate requests that ran together."""
    model.configure(max_batch_size=ROWS, max_queue_delay_microseconds=60_000_000)
    before = executions(model)

    def send(row):
        cut = slice(row, row + 1)
        if isinstance(inputs, dict):
            return model.infer({name: column[cut] for name, column in inputs.items()})
        return model.infer(inputs[cut])

    with ThreadPoolExecutor(ROWS) as pool:
        futures = [pool.submit(send, row) for row in range(ROWS)]
    assert executions(model) == before + 1, [each.exception() for each in futures]
    return futures


def executions(model):
    return model.statistics()["model_stats"][0]["execution_count"]


def assert_answers(model, inputs, tolerance=1e-9, **expected):
    results = [future.result() for future in in_one_batch(model, inputs)]
    assert set(results[0]) == set(expected)
    for name, values in expected.items():
        served = np.concatenate([result[name] for result in results])
        wanted = np.asarray(values)[:ROWS].reshape(ROWS, -1)
        assert served.shape == wanted.shape
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(served, wanted, rtol=tolerance, atol=tolerance)
        else:
            plain = [each.decode() if isinstance(each, bytes) else each for each in served.flat]
            assert plain == wanted.ravel().tolist()


def failed_rows(model, inputs):
    futures = in_one_batch(model, inputs)
    return {row: str(each.exception()) for row, each in enumerate(futures) if each.exception()}
