"""What the manual links to exists, and so do the commands and options that it shows."""

import functools
import re
import shlex
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from modeldrop.cli.app import load_command
from modeldrop.cli.commands import COMMANDS
from rigs.corpus import ROOT
from rigs.manual import blocks

README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
OWN_OPTIONS = {"--version", "--install-completion", "--show-completion", "-h", "--help"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    found = []
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children).lower()
            found.append(re.sub(r"[^\w -]", "", text).replace(" ", "-"))
    return {f"{a}-{n}" if n else a for a in found for n in range(found.count(a))}


def links(page):
    for token in tokens(page):
        for child in token.children or ():
            url = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "none:")
            if not url.scheme:
                target = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield target, unquote(url.fragment)


def broken_links(page):
    return [
        f"{target.name}#{anchor}".rstrip("#")
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def command_lines(page):
    """The words after each `modeldrop` that a shell would run."""
    for language, text in blocks(page):
        for line in text.replace("\\\n", " ").splitlines():
            if "modeldrop " not in line or not (language in ("sh", "bash") or line[:2] == "$ "):
                continue
            lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars=";&|()")
            lexer.whitespace_split = True
            words = []
            for word in [*lexer, ";"]:
                if not set(word) <= set(";&|()"):
                    if words or not re.fullmatch(r"sudo|do|then|time|\w+=.*", word):
                        words.append(word)
                    continue
                if words[1:] and words[0] == "modeldrop":
                    yield words[1:]
                words = []


@functools.cache
def options_of(command):
    parameters = load_command(command).params
    return {"-h", "--help"} | {name for p in parameters for name in p.opts + p.secondary_opts}


def unknown_words(page):
    found = []
    for command, *words in command_lines(page):
        if command in COMMANDS:
            options = {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)}
            found += [f"{command} {option}" for option in sorted(options - options_of(command))]
        elif command not in OWN_OPTIONS:
            found.append(command)
    return found


@each_page
def test_links_and_anchors_resolve(page):
    assert not broken_links(page)


@each_page
def test_commands_and_options_exist(page):
    assert not unknown_words(page)


def test_readme_lists_every_page():
    assert not set(PAGES[1:]) - {target for target, _ in links(README)}


def test_mistakes_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `[raw]` key\n[a](#the-raw-key) [b](#raw) ![c](gone.png) [d](https://example.com)\n\n"
        "| e |\n|---|\n| [e](page.md#other) |\n\n"
        "```sh\nsudo modeldrop enrol  # --note\nA=b modeldrop push m \\\n --al | grep -v x\n```\n"
        "```text\n$ cd x && modeldrop status --json --chek=1\nmodeldrop 0.2.0\n```\n"
    )
    assert broken_links(page) == ["page.md#raw", "gone.png", "page.md#other"]
    assert unknown_words(page) == ["enrol", "push --al", "status --chek"]
