"""Puts values into shell code, so that the shell takes them as data.

A plain value is written in. Any other travels in a variable, whose text a shell never runs.
"""

import re
from collections.abc import Mapping, Sequence
from posixpath import basename

from oarlock import InputError

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_PLAIN = re.compile(r"[\w@%+:,./-][\w@%+=:,./-]*", re.ASCII)
# Each of these reads its words as code once more.
_READS_AGAIN = re.compile(
    rf"(?:^|[\s;&|(`/])(?:(eval|ssh|su|let|watch)\s|({'|'.join(_SHELLS)})(?:\s+-\w+)*\s+(?:-\w*c\s|<<))"
)
_TOKEN = re.compile(
    r"""\\.|\$\(\(|\(\(|\$\(|\$'|<<<|<<-?\s*(?P<quote>['"\\]?)(?P<end>\w+)['"]?|[()'"`#\n]""",
    re.DOTALL,
)
_REFERENCES = {
    **dict.fromkeys(("", "(", "`", "#"), '"${%s}"'),
    **dict.fromkeys(('"', "<<"), "${%s}"),
    "'": """'"${%s}"'""",
    "$'": """'"${%s}"$'""",
}


def script_at(words: Sequence[str]) -> int | None:
    """Which word is a shell's code, as after `bash -lc`."""
    for start, program in enumerate(words):
        for at in range(start + 1, len(words) - 1) if basename(program) in _SHELLS else ():
            if re.fullmatch(r"-[a-zA-Z]*c[a-zA-Z]*", words[at]):
                return at + 1 + (words[at + 1] == "--")
            if not (words[at].startswith("-") or re.fullmatch(r"[-+]\w*o", words[at - 1])):
                break
    return None


def fill_script(
    script: str, placeholder: re.Pattern[str], values: Mapping[str, str]
) -> tuple[str, dict[str, str]]:
    """The script, and the variables that it now refers to."""
    variables = {}

    def reference(match: re.Match[str]) -> str:
        value = values.get(name := match[1])
        if value is None or _PLAIN.fullmatch(value):
            return value or match[0]
        context = _context(script[: match.start()])
        again = _READS_AGAIN.search(script, 0, match.start())
        if again or context not in _REFERENCES:
            where = f"after {again[1] or again[2]}" if again else "where it stands"
            raise InputError(
                f"{match[0]} can be {value[:60]!r}, which cannot be kept as data {where}; "
                "put the placeholder in env, and use that variable"
            )
        variable = f"OARLOCK_PARAMETER_{[*values].index(name)}"
        variables[variable] = value
        return _REFERENCES[context] % variable

    return placeholder.sub(reference, script), variables


def _context(code: str) -> str:
    """What is open at the end of the code: a quote, a substitution, a comment or a document."""
    stack, at = [""], 0
    documents: list[re.Match[str]] = []
    while token := _TOKEN.search(code, at):
        word, inside, at = token[0], stack[-1], token.end()
        if inside in ("'", "#"):
            # Nothing is special here, not even a backslash.
            end = code.find("'" if inside == "'" else "\n", token.start())
            if end < 0:
                break
            at = end + (inside == "'")
            stack.pop()
        elif inside == "$'":
            stack[-1:] = [] if word in ("'", "$'") else [inside]
        elif word == inside != "(" or (word == ")" and inside in ("(", "((")):
            stack.pop()
        elif word in ("$(", "`"):
            stack.append(word[-1])
        elif word == "$((" or (word == "((" and inside != '"'):
            stack += ["((", "(("]
        elif inside == '"':
            at = token.start() + (2 if word.startswith("\\") else 1)
        elif word in ("(", "'", '"', "$'"):
            stack.append("((" if inside == "((" and word == "(" else word)
        elif word == "#" and not code[: token.start()][-1:].strip(" \t\n;"):
            stack.append(word)
        elif token["end"] and inside != "((":
            documents.append(token)
        elif word == "\n":
            while documents:
                opening = documents.pop(0)
                if not (last := re.compile(rf"(?m)^\t*{opening['end']}\n").search(code, at)):
                    plain = not opening["quote"] and not re.search(r"\$\(|`", code[at:])
                    return "<<" if plain else "<<'"
                at = last.end()
    escaped = stack[-1] not in ("'", "#") and code[at:].endswith("\\")
    return "\\" if escaped else "((" if "((" in stack else stack[-1]
