"""Each notebook runs top to bottom in a real kernel, with no red output and no trace in git."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import pytest
from nbclient import NotebookClient

from tests.course.course import NOTEBOOKS, copy_checkout, read, with_answers

WIDGET = "application/vnd.jupyter.widget-view+json"
EXTRAS = {"07-bring-your-own-model": ["torch", "sklearn", "xgboost"], "08-to-production": ["ray"]}
[TEXT] = [path for path in NOTEBOOKS if path.stem.startswith("09-")]
[TOKENS] = [path for path in NOTEBOOKS if path.stem.startswith("10-")]
stem = attrgetter("stem")


def git(folder, *arguments):
    return subprocess.check_output(["git", "-C", folder, *arguments], text=True)


def new_clone(folder):
    git(copy_checkout(folder), "init", "--quiet")
    git(folder, "add", "--all")
    return folder


@pytest.fixture(scope="module")
def shared_clone(tmp_path_factory):
    return new_clone(tmp_path_factory.mktemp("clone"))


def run(path, clone, downloads=False):
    """Runs it, answers included, on the clone's own package. Gives each cell's source and text."""
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(clone),
        "IPYTHONDIR": str(clone / ".git/ipython"),
    }
    if not downloads:
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(clone / ".git/hub")}
    notebook = with_answers(path)
    client = NotebookClient(notebook, timeout=200)
    client.execute(cwd=clone / "notebooks", env=variables)
    assert git(clone, "ls-files", "--modified", "--others", "--exclude-standard") == ""
    return [
        (cell.source, "".join(map(text_of, cell.get("outputs", [])))) for cell in notebook.cells
    ]


def text_of(output):
    assert output.get("name") != "stderr", output.text
    data = output.get("data", {})
    text = output.get("text") or data.get("text/plain", "")
    if WIDGET in data:  # What a reader without widgets sees in its place.
        assert text.split()[0] in data["text/html"]
    assert " object at 0x" not in text
    assert "command not found" not in text  # A shell line's errors arrive as ordinary output.
    return text


def assert_embeddings_match(printed, model):
    assert re.search(rf"(?m)^Using {model}", printed)
    plain, padded = map(float, re.findall(r"(?i)lowest cosine similarity\D+(\d\.\d+)", printed))
    assert min(plain, padded) > 0.99999


def assert_one_text_three_ways(printed, model):
    assert re.search(rf"(?m)^Using {model}", printed)
    assert re.findall(r"(\d) of 8 answers equal", printed) == ["8"] * 3
    assert len(re.findall(r"the first token [\d.]+x as soon, [\d.]+x the tokens", printed)) == 2


def assert_names_what_it_skips(path, shown):
    printed = "\n".join(text for _, text in shown)
    if path == TEXT:
        assert_embeddings_match(printed, "the stand-in")
    if path == TOKENS:
        assert_one_text_three_ways(printed, "the stand-in")
    named = re.findall(r'(?m)^Skipped.*pip install -e "\.\[(\w+)\]"', printed)
    assert named == [extra for extra in EXTRAS.get(path.stem, []) if not find_spec(extra)]
    if "tensorrt" in path.stem:
        assert re.search(r"Skipped TensorRT FP16.* gpu extra|TensorRT FP16 +GPU", printed)


def serves_the_examples(path):
    return any(re.search(r"wb\.serve\((wait=False)?\)", cell.source) for cell in read(path).cells)


@pytest.fixture(scope="module")
def first_lesson(tmp_path_factory):
    """A clone in which the first notebook has run, and what that showed."""
    clone = new_clone(tmp_path_factory.mktemp("clone"))
    return clone, run(NOTEBOOKS[0], clone)


def test_train_to_serve(first_lesson):
    _, shown = first_lesson
    retired, kept = (text for source, text in shown if "print(ask_version_1())" in source)
    assert "the versions being served are [2]" in retired
    assert kept.startswith("version 1 reads 7")


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", NOTEBOOKS[::-1], ids=stem)
def test_twice_in_a_row_and_before_the_earlier_ones(path, shared_clone):
    for _ in range(2):
        assert_names_what_it_skips(path, run(path, shared_clone))


@pytest.mark.slow
@pytest.mark.parametrize("path", list(filter(serves_the_examples, NOTEBOOKS[1:])), ids=stem)
def test_after_the_first_has_changed_the_examples(path, first_lesson):
    clone, _ = first_lesson
    assert_names_what_it_skips(path, run(path, clone))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.extra(extra) for extra in EXTRAS[path.stem]])
        for path in NOTEBOOKS
        if path.stem in EXTRAS
    ],
    ids=stem,
)
def test_with_its_extras(path, shared_clone):
    assert "Skipped" not in "".join(text for _, text in run(path, shared_clone))


@pytest.mark.extra("huggingface", "transformers", "sentence_transformers")
def test_the_text_lesson_with_the_real_model(shared_clone):
    printed = "\n".join(text for _, text in run(TEXT, shared_clone, downloads=True))
    assert_embeddings_match(printed, "sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.extra("huggingface", "transformers", "torch")
@pytest.mark.timeout(600)
def test_the_continuous_batching_lesson_with_the_real_model(shared_clone):
    printed = "\n".join(text for _, text in run(TOKENS, shared_clone, downloads=True))
    assert_one_text_three_ways(printed, "distilbert/distilgpt2")
