"""Find the lines of a project that end in a comment such as `# name`."""

import re


def marked_lines(project):
    return {
        match[1]: f"{file.name}:{number}"
        for file in project.path.glob("*.py")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if (match := re.search(r"  # (\w+)$", line))
    }


def found(test):
    """A report's entry as its cause, and the line and op of each source."""
    assert test["culprit"] == next((each["where"] for each in test["sources"]), None)
    return test["cause"], [(each["where"], each["op"]) for each in test["sources"]]
