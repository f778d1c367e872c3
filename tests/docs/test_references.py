"""What the pages point to is there: files, headings, commands and flags."""

import re
import shlex

import pytest

from tests.docs.pages import CHECKOUT, PAGES, blocks, code_spans, prose
from workbench._cli import _COMMANDS, main

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def command_lines(page):
    script = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
    found = re.findall(r"(?m)(?:^|\$ |/bin/)workbench ([^&>|\n]*)", script)
    return [shlex.split(line, comments=True) for line in found]


@each_page
def test_its_links_lead_to_files_and_headings(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in links(PAGES["README"])}
    assert {f"docs/{name}.md" for name in PAGES if name != "README"} <= linked


def test_every_command_line_parses(monkeypatch):
    parsed = []
    for module, _ in _COMMANDS.values():
        monkeypatch.setattr(module, "run", lambda args: parsed.append(args.command) or 0)
    for page in PAGES.values():
        for words in command_lines(page):
            main(words)
    assert {"lab", "serve", "doctor", "perf", "export"} <= set(parsed)


@pytest.mark.parametrize("command", _COMMANDS)
def test_a_command_in_a_sentence_has_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    known = set(re.findall(r"-[\w-]+", capsys.readouterr().out))
    spans = [span.split() for page in PAGES.values() for span in code_spans(page)]
    mentions = [" ".join(words) for words in spans if words[:2] == ["workbench", command]]
    assert mentions
    assert set(re.findall(r"[ \[](-[\w-]+)", " ".join(mentions))) <= known


def test_each_environment_variable_in_the_code_is_listed():
    """Those named on a line that mentions the environment, or in a table of variables."""
    used = set()
    places = re.compile(r"(?m)^_ENVIRONMENT = \{[^}]*|^.*(?:environ\b|thread_limits).*")
    for file in (CHECKOUT / "workbench").rglob("*.py"):
        for place in places.findall(file.read_text()):
            used.update(re.findall(r"[\"']([A-Z][A-Z0-9_]{3,})[\"']", place))
    assert {"XDG_CACHE_HOME", "PYTHONIOENCODING"} <= used
    assert used <= set(re.findall(r"\w+", PAGES["reference/environment"].read_text()))


def test_the_files_that_the_architecture_page_names_are_there():
    paths = [span for span in code_spans(PAGES["architecture"]) if re.match(r"_\w+/", span)]
    assert len(paths) > 20
    assert [path for path in paths if not (CHECKOUT / "workbench" / path).exists()] == []
