"""Finds the line that a test has marked as the cause."""

import inspect


def marked(code, mark="# cause"):
    lines, first = inspect.getsourcelines(code)
    return inspect.getsourcefile(code), first + next(index for index, line in enumerate(lines) if mark in line)


def named(found):
    """The file and line of a finding or a place."""
    evidence = getattr(found, "evidence", None) or vars(found)
    return evidence["file"], evidence["line"]
