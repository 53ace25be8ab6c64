"""A table as LaTeX in plain ASCII, which any engine compiles with no package but booktabs."""

# ruff: noqa: RUF001
import re
import unicodedata
from itertools import count

from fedsim_des.analysis.wording import TextTable

_SMALL = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_SMALL += " upsilon varphi chi psi omega"
_CAPITAL = "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P Sigma Sigma T Upsilon Phi X Psi Omega"
_SIGNS = "×times ±pm ·cdot ÷div ≤leq ≥geq ≠neq ≈approx ∞infty →to ←gets ↔leftrightarrow ↑uparrow ↓downarrow"
_SIGNS += " ∇nabla ∂partial ∑Sigma √surd ∈in ℓell ∼sim −- ⁄/"
_MATHS = {
    **dict(zip(map(chr, count(ord("α"))), _SMALL.split(), strict=False)),
    **dict(zip(map(chr, count(ord("Α"))), _CAPITAL.split(), strict=False)),
    **{entry[0]: entry[1:] for entry in _SIGNS.split()},
}
_LETTERS = "ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi"
_TEXT = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{entry[0]: "\\" + entry[1:] + "{}" for entry in _LETTERS.split()},
    **{character: r"\ensuremath{" + "\\" * (len(name) > 1) + name + "}" for character, name in _MATHS.items()},
    **{"–": "--", "—": "---", "‘": "`", "’": "'", "“": "``", "”": "''", "°": r"\ensuremath{^\circ}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327"
_ACCENTS = dict(zip(_MARKS, "`'^~=u.\"rHvdc", strict=True))
_SCRIPTS = {"<super>": "textsuperscript", "<sub>": "textsubscript"}


def latex_table(table: TextTable, title: str = "") -> str:
    # The braces keep a name that starts with [ or * from being read as an option of the line break before it.
    header, *rows = (
        " & ".join(["{" + escape(name) + "}", *map(escape, cells)]) + r" \\"
        for name, *cells in [table.header, *table.rows]
    )
    lines = [
        r"\begin{table}% needs \usepackage{booktabs}",
        r"\centering\small",
        r"\caption{" + escape(f"{title}. {table.caption}" if title else table.caption) + "}",
        r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def escape(text: str) -> str:
    """Text as LaTeX. A character that its standard fonts lack is written as its code point, such as [U+4E2D]."""
    return re.sub(r"[^ A-Za-z0-9]", lambda found: _character(found[0]), unicodedata.normalize("NFC", text))


def _character(character: str) -> str:
    if character in _TEXT or " " <= character <= "~":
        return _TEXT.get(character, character)
    parts = unicodedata.normalize("NFKD", character)
    if parts != character and all(part in _TEXT or part in _ACCENTS or " " <= part <= "~" for part in parts):
        written = ""
        for part in parts:
            written = f"\\{_ACCENTS[part]}{{{written}}}" if part in _ACCENTS else written + _character(part)
        script = _SCRIPTS.get(unicodedata.decomposition(character).partition(" ")[0])
        return f"\\{script}{{{written}}}" if script else written
    return f"[U+{ord(character):04X}]"
