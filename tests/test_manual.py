"""The manual's links lead somewhere, and its flags exist."""

import re

from conftest import ROOT, mkml

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def anchors(page):
    headings = re.findall("^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^#):]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_every_command_has_the_flags_that_the_manual_gives_it():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    code = re.findall("```sh\n(.*?)```", text, re.S) + re.findall("`(mkml .*?)`", text)
    commands = re.findall(r"^ *mkml ((?:cache )?[a-z]+)([^#\n|]*)", "\n".join(code), re.M)
    helps = {name: mkml(*name.split(), "--help").stdout for name in {name for name, _ in commands}}
    assert len(helps) > 20
    for name, rest in commands:
        for flag in re.findall(r" (--[a-z-]+)", rest):
            assert re.search(rf"{flag}\b(?!-)", helps[name]), f"mkml {name} {flag}"
