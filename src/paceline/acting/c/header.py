"""One self-contained C header: the runtime, a policy as constant data, and functions to call."""

import json
import re
import textwrap
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from paceline.acting.c.arrays import context_parts, context_size, observation_size
from paceline.acting.c.packing import FORMAT, PackedPolicy, pack
from paceline.acting.c.vectors import make_vectors
from paceline.acting.policy_file import PolicyState
from paceline.data.model_spec import ModelSpec
from paceline.data.spaces.candidates import has_sequence
from paceline.data.spaces.columns import Categories, Columns
from paceline.data.spaces.tree import CANDIDATES_KEY, Leaf, name_of
from paceline.data.storage import write_atomically
from paceline.errors import OptionError

_WIDTH = 100
_TABLES = {"elements": "paceline_element", "layers": "paceline_layer", "inputs": "paceline_input"}


def runtime_source() -> str:
    return files("paceline").joinpath("include", "paceline.h").read_text("ascii")


def vectors_path(header: Path) -> Path:
    return header.with_suffix(".vectors.json")


def export_c(policy: PolicyState, path: Path) -> None:
    """Write the header to `path`, and its test vectors beside it."""
    spec, name = policy.spec, _identifier(path)
    packed = pack(spec, policy.weights)
    # The checksum makes two different policies of one name an error, and not a silent choice.
    guard = f"{name.upper()}_{int(packed.head['checksum']):08X}_H"
    parts = [
        _introduction(policy, name),
        f"#ifndef {guard}\n#define {guard}",
        runtime_source().rstrip(),
        f"#if PACELINE_FORMAT != {FORMAT}\n"
        '#error "A header from another Paceline came first. Export both with one version."\n#endif',
        _constants(spec, packed, name),
        _data(packed, name),
        *_functions(spec, name),
        f"#endif /* {guard} */\n",
    ]
    vectors = make_vectors(policy)
    write_atomically(path, "\n\n".join(parts).encode("ascii"))
    write_atomically(vectors_path(path), vectors.encode("ascii"))


def _identifier(path: Path) -> str:
    """The start of the header's names, from the file's stem."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", path.stem).strip("_")
    if name.lower() == "paceline":
        raise OptionError(
            f"The names in {path.name} would be those of the runtime, such as paceline_act. Give "
            "the file another name, such as policy.h."
        )
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def _introduction(policy: PolicyState, name: str) -> str:
    spec = policy.spec
    lines = [
        f"A Paceline policy: the model {spec.model}, at version {policy.weights.version}.",
        "Its functions are at the end of this file. They return 0, or a code that paceline_explain",
        "puts into words. Link with -lm.",
        "",
        "observation, raw, and each part in row-major order:",
        *_describe_leaves(part.leaf for part in context_parts(spec)),
    ]
    if spec.scores_rows:
        width = spec.candidate_rows.width
        lines += [
            f"  [{context_size(spec)}..] {_quoted(CANDIDATES_KEY)}: row after row, of {width} each",
            "action:",
            f"  [0] the chosen row, counting from {spec.actions.parts[0].leaf.space.start}",
            "mask: 1 for each legal row and 0 for any other, which is not read",
        ]
    else:
        if spec.observations.candidates:
            lines.append("  Fill absent candidates with zeros, and forbid them in the mask.")
        lines += ["action:", *_describe_leaves(part.leaf for part in spec.actions.parts)]
        lines.append(
            "mask: 1 for a legal choice, 0 for an illegal one; all choices of the action's first "
            "discrete number, then of the next"
            if spec.actions.logits
            else "mask: NULL, since the action has no choices"
        )
    if spec.observations.has_mask:
        lines.append("  The key action_mask goes here, and not into the observation.")
    if policy.masked:
        lines.append("  The policy was trained with masks. With NULL, every choice is legal.")
    if spec.rnn_size:
        lines.append(f"memory: {name.upper()}_MEMORY_SIZE floats, set to 0 when an episode begins")
    wrapped = [
        piece
        for line in lines
        for piece in textwrap.wrap(line, _WIDTH - 3, subsequent_indent="      ") or [""]
    ]
    return "/* " + "\n".join(f" * {line}".rstrip() for line in wrapped)[3:] + "\n */"


def _describe_leaves(leaves: Iterable[Leaf]) -> list[str]:
    lines, first = [], 0
    for leaf in leaves:
        space, last = leaf.space, first + leaf.size - 1
        if isinstance(space, Categories):
            meaning = f"the index, from 0, among {', '.join(map(_quoted, space.labels))}"
        elif isinstance(space, Columns):
            meaning = f"the columns {', '.join(map(_quoted, space.names))}"
        else:
            meaning = " ".join(str(space).split())
        key = f"{_quoted(name_of(leaf.path))}: " if leaf.path else ""
        if leaf.size:
            lines.append(f"  [{first}{f'..{last}' if last > first else ''}] {key}{meaning}")
        first = last + 1
    return lines


def _quoted(text: Any) -> str:
    """A user's text as JSON, without the characters that could end a comment or be a trigraph."""
    return json.dumps(text).replace("*", "\\u002a").replace("?", "\\u003f")


def _constants(spec: ModelSpec, packed: PackedPolicy, name: str) -> str:
    sizes = {"OBSERVATION_SIZE": observation_size(spec), "MASK_SIZE": spec.actions.logits}
    if spec.scores_rows:
        rows = {"CONTEXT_SIZE": context_size(spec), "ROW_SIZE": spec.candidate_rows.width}
        sizes = rows | (sizes if _has_fixed_shape(spec) else {})
    sizes |= {"ACTION_SIZE": spec.actions.width, "WORK_SIZE": int(packed.head["work_size"])}
    if spec.rnn_size:
        sizes["MEMORY_SIZE"] = spec.rnn_size
    lines = [f"#define {name.upper()}_{key} {size}" for key, size in sizes.items()]
    return "\n".join(lines)


def _data(packed: PackedPolicy, name: str) -> str:
    members, values = ["paceline_policy head;"], [f"{_literal(packed.head[()])},"]
    for field, kind in _TABLES.items():
        table = getattr(packed, field)
        members.append(f"{kind} {field}[{len(table)}];")
        values.append("{" + ",\n     ".join(map(_literal, table)) + "},")
    members.append(f"float numbers[{len(packed.numbers)}];")
    numbers = [*map(_literal, packed.numbers)]
    lines = (", ".join(numbers[first : first + 6]) for first in range(0, len(numbers), 6))
    values.append("{" + ",\n     ".join(lines) + "}")
    return "\n".join(
        [
            "static const struct {",
            *(f"    {member}" for member in members),
            f"}} {name}_tables = {{",
            *(f"    {value}" for value in values),
            "};",
            "",
            "/* The policy, for the runtime's own functions. */",
            f"static inline const paceline_policy *{name}_model(void) {{",
            f"    return (const paceline_policy *)(const void *)&{name}_tables;",
            "}",
        ]
    )


def _literal(value: Any) -> str:
    """NumPy prints the fewest digits that give the same number back."""
    if isinstance(value, np.void):
        return "{" + ", ".join(_literal(value[field]) for field in value.dtype.names or ()) + "}"
    if isinstance(value, np.floating):
        digits = np.format_float_scientific(value, trim="-", exp_digits=1)
        return digits + ("f" if value.dtype == np.float32 else "")
    return str(value) + ("u" if isinstance(value, np.unsignedinteger) else "")


def _has_fixed_shape(spec: ModelSpec) -> bool:
    """Whether an observation and a mask are all that the policy needs to act."""
    return not (spec.rnn_size or (spec.scores_rows and has_sequence(spec.observations.space)))


def _functions(spec: ModelSpec, name: str) -> list[str]:
    """A function that takes more than an observation and a mask says so in its name."""
    upper = name.upper()
    # For each suffix: further parameters, the middle fields of paceline_step, and further arrays.
    forms: dict[str, tuple[str, str, str]] = {}
    if spec.scores_rows:
        forms["_with_rows"] = ("size_t rows, float *scores, ", "NULL, rows, scores", "")
        if _has_fixed_shape(spec):
            forms[""] = ("", f"NULL, {upper}_MASK_SIZE, scores", f", scores[{upper}_MASK_SIZE]")
    elif spec.rnn_size:
        forms["_with_memory"] = ("float *memory, ", "memory, 0, NULL", "")
    else:
        forms[""] = ("", "NULL, 0, NULL", "")
    # For each of the runtime's functions: what it does, its last parameters, and its arguments.
    calls = {
        "act": ("Writes the likeliest action.", "float *action", "action"),
        "sample": (
            "Samples an action from the stream *random. log_probability may be NULL.",
            "uint64_t *random, float *action, float *log_probability",
            "random, action, NULL, log_probability",
        ),
    }
    if spec.actions.logits:
        summary = "Writes the probability of each choice, laid out like the mask."
        calls["probabilities"] = (summary, "float *probabilities", "probabilities")
    functions = []
    for suffix, (further, fields, arrays) in forms.items():
        for call, (summary, last, arguments) in calls.items():
            note = " `scores` is room for `rows` floats." if "rows" in further else ""
            function = f"paceline_{call}"
            if call == "act" and not spec.grids:  # this leaves the convolutions' code out
                function, arguments = "paceline_act_using", f"NULL, {arguments}"
            start = f"static inline int {name}_{call}{suffix}("
            functions.append(
                f"/* {summary}{note} */\n"
                f"{start}const float *observation, const unsigned char *mask,\n"
                f"{' ' * len(start)}{further}{last}) {{\n"
                f"    float work[{upper}_WORK_SIZE]{arrays};\n"
                f"    paceline_step step = {{observation, mask, {fields}, work,\n"
                f"                          {upper}_WORK_SIZE}};\n"
                f"    return {function}({name}_model(), &step, {arguments});\n"
                "}"
            )
    return functions
