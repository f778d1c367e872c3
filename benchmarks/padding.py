"""What padding gains on a sentence encoder: python benchmarks/padding.py [--rounds N]

It serves all-MiniLM-L6-v2 as notebook 9 does, with that notebook's sentences, and so needs the
`huggingface` extra and the network. The variants take turns, so that noise falls on all of them.
"""

import argparse
import re
import tempfile
from pathlib import Path
from statistics import median

import nbformat
import numpy as np

import workbench as wb

NAME = "sentence-transformers/all-MiniLM-L6-v2"
NOTEBOOK = Path(__file__).parents[1] / "notebooks/09-text-of-varying-length.ipynb"
PAD_TO = [None, "longest", 32]
CLIENTS = 32


def main(rounds, seconds):
    from transformers import AutoModel, AutoTokenizer

    code = "\n".join(cell.source for cell in nbformat.read(NOTEBOOK, 4).cells)
    sentences = re.search(r'sentences = """\n(.*?)\n"""', code, re.DOTALL)[1].splitlines()
    tokenizer, network = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)

    def tokenize(text):
        return tokenizer([each.decode() for each in text.flat], padding=True, return_tensors="np")

    def pool(last_hidden_state, attention_mask):
        total = (last_hidden_state * attention_mask[..., None].astype("float32")).sum(axis=1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    ports = {"http_port": 0, "grpc_port": 0, "metrics_port": 0}
    with tempfile.TemporaryDirectory() as folder, wb.serve(folder, **ports) as server:
        encoder = server.add("encoder", network, example=tokenizer("Hello"), format="onnx")
        steps = [encoder.pad(to, name=f"encoder_{to}") if to else encoder for to in PAD_TO]
        pipelines = [
            server.add_pipeline(f"embed_{to}", [tokenize, step, pool], example=sentences[:2])
            for to, step in zip(PAD_TO, steps, strict=True)
        ]
        choices = {"encoder": {"pad_to": PAD_TO}}
        predictions = pipelines[0].simulate(CLIENTS, inputs=sentences, steps=choices)
        for _ in range(rounds):
            for pipeline in pipelines:
                pipeline.benchmark(CLIENTS, inputs=sentences, seconds=seconds).result()

        print("pad_to    requests/s   gain         range   predicted   gain   padding")
        for to, pipeline, predicted in zip(PAD_TO, pipelines, predictions, strict=True):
            pairs = zip(pipeline.runs, pipelines[0].runs, strict=True)
            gains = [run.throughput / plain.throughput for run, plain in pairs]
            expected = predicted.throughput / predictions[0].throughput
            print(
                f"{to!s:9} {median(run.throughput for run in pipeline.runs):10.0f} "
                f"{median(gains):5.2f}x {min(gains):5.2f} to {max(gains):.2f} "
                f"{predicted.throughput:11.0f} {expected:5.2f}x {predicted.padding:9.0%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=3)
    main(**vars(parser.parse_args()))
