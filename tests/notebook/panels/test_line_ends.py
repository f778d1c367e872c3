import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench._notebook.panels.line_ends import in_form_of, plain

FILES = st.text("ab \r\n\x0c\u2028")


@settings(derandomize=True)
@given(FILES)
def test_an_unedited_file_comes_back_unchanged(file):
    assert in_form_of(file, plain(file)) == file


@pytest.mark.parametrize(
    ("original", "edited", "saved"),
    [
        ("a\r\nb\r\n", "a\nnew\nb\n", "a\r\nnew\r\nb\r\n"),
        ("a\r\nb\nc\r\n", "a\nb\nchanged\n", "a\r\nb\nchanged\r\n"),
        ("a\r\n", "\ufeffa\r\nb\r\n", "a\r\nb\r\n"),
        ("", "a\n", "a\n"),
    ],
)
def test_an_edit_keeps_the_form_of_the_file(original, edited, saved):
    assert in_form_of(original, edited) == saved
