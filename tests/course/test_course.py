"""The notebooks form one course."""

import re

import pytest

from tests.course.course import INDEX, NOTEBOOKS, prose, read

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def links(text):
    return re.findall(r"\]\((?!https:|#)([^)#]+)", text)


def test_the_index_lists_them_in_order():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))
    assert links(prose(INDEX)) == [path.name for path in NOTEBOOKS]


@each_notebook
def test_it_has_a_number_goals_and_exercises_with_answers(path):
    opening = read(path).cells[0].source
    assert opening.startswith(f"# {int(path.name[:2])}. ")
    assert "By the end you will be able to:\n\n1. " in opening
    _, exercises = prose(path).split("\n## Exercises\n")
    questions = re.split(r"(?m)^\*\*\d\.\*\* ", exercises)[1:]
    assert len(questions) >= 2
    assert all("<details><summary>Answer</summary>" in question for question in questions)
    # Within one cell, Jupyter sets a folded answer against the next question.
    assert all(cell.source.count("<details>") <= 1 for cell in read(path).cells)


@each_notebook
def test_it_links_to_the_index_and_the_next_and_to_nothing_that_a_wheel_lacks(path):
    cells, course = read(path).cells, [*NOTEBOOKS, INDEX]
    assert INDEX.name in links(cells[0].source)
    assert course[course.index(path) + 1].name in links(cells[-1].source)
    assert set(links(prose(path))) <= {each.name for each in course}


@each_notebook
def test_no_output_is_stored(path):
    assert not any(cell.get("outputs") for cell in read(path).cells)
