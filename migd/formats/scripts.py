"""The commands that a site's script has, as far as can be told without running it. Nothing here opens a file."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping

LONGEST_WORD = 4096  # a script that doubles a variable again and again must not fill the memory
MOST_NESTING = 4  # of `$(...)`

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`"
_PIECE = re.compile(
    rf"""'[^']*'|"(?:\\.|[^"\\])*"|{_SUBSTITUTION}|\$\{{[^{{}}\n]*\}}|\\.|[^\s;&|()<>'"\\]""", re.DOTALL
)
_TOKEN = re.compile(
    r"""(?P<skip>[ \t]+|\\\n|\#[^\n]*)"""
    r"""|(?P<heredoc><<-?[ \t]*['"\\]?(?P<until>[A-Za-z_]\w*)['"]?)"""
    r"""|(?P<redirection>[0-9&]?[<>]+&?(?!\())"""
    rf"""|(?P<word>(?:{_PIECE.pattern})+)"""
    r"""|(?P<end>.)""",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^{}]*))?\}")
_LOOK_UP = re.compile(r"(?:\$\(|`) *(?:which|command -v|type -[pP]) +([\w.-]+)[^)`]*[)`]")
_KEYWORDS = ("if", "then", "elif", "else", "while", "until", "do", "!", "{", "}")
_DECLARATIONS = ("export", "local", "readonly", "declare")
_PYTHON_TEXT = re.compile(r"print|log|debug|info|warn|error|exit|write|exception|argument|help", re.IGNORECASE)


def shell_commands(text: str, variables: dict[str, str], depth: int = 0) -> Iterator[list[str]]:
    """Each simple command as its words, whether or not it would be reached. Assignments go into `variables`."""
    for written in _split(text):
        words: list[str] = []
        for word in written:
            live = re.sub(r"(?s)\\.", "", "".join(piece for piece in _PIECE.findall(word) if piece[0] != "'"))
            for inner in re.findall(_SUBSTITUTION, live) if depth < MOST_NESTING else ():
                yield from shell_commands(inner.removeprefix("$")[1:-1], variables, depth + 1)
            if not words and (assigned := _ASSIGNMENT.fullmatch(word)):
                variables[assigned[1]] = _expand(assigned[2], variables)
            elif words or word not in (*_KEYWORDS, *_DECLARATIONS):
                expanded = _expand(word, variables)
                words += expanded.split() if _VARIABLE.fullmatch(word) else [expanded]
        if words:
            yield words


def _split(text: str) -> Iterator[list[str]]:
    """The words as they are written, without comments, redirections and here-documents."""
    words: list[str] = []
    position, here_until, is_redirected = 0, "", False
    while token := _TOKEN.match(text, position):
        position = token.end()
        if token["heredoc"]:
            here_until = token["until"]
        elif token["word"] and not is_redirected:
            words.append(token["word"])
        elif token["end"]:
            yield words
            words = []
            if token["end"] == "\n" and here_until:
                last = re.compile(rf"(?m)^\t*{here_until}$").search(text, position)
                position, here_until = last.end() if last else position, ""
        if not token["skip"]:
            is_redirected = bool(token["redirection"])
    yield words


def _expand(word: str, variables: Mapping[str, str]) -> str:
    """Without its quotes. A variable that is not known stays as it is written."""

    def value(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[2]) or found[3] or found[0]

    def unquoted(piece: re.Match[str]) -> str:
        if piece[0][0] in "'\"":
            return re.sub(r'\\(["$`\\])', r"\1", piece[0][1:-1])
        return piece[0].removeprefix("\\").replace("\n", "")

    plain = _LOOK_UP.sub(r"\1", _PIECE.sub(unquoted, word))
    return _VARIABLE.sub(value, plain[:LONGEST_WORD])[:LONGEST_WORD]


def python_commands(text: str) -> Iterator[list[str]]:
    """Each list that could be a command line, and each command in a text that is passed to a function."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of an old escape in the script
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.List) and node.elts:
            yield [*map(_python_text, node.elts)]
        elif isinstance(node, ast.Call) and node.args:
            called = getattr(node.func, "attr", "") or getattr(node.func, "id", "")
            if not _PYTHON_TEXT.search(called):
                yield from shell_commands(_python_text(node.args[0]), {})


def _python_text(node: ast.expr) -> str:
    """With `_` for whatever is known only when the script runs."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(_python_text, node.values))
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "_"
