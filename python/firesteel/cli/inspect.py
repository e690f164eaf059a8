"""`firesteel inspect`: what a saved file holds. It runs none of the file's code."""

import sys

from ..saving.container import MappedFile
from ..saving.contents import Contents, StoredWeight, TensorInput, Varying
from ..saving.loader import describe_build, format_condition, read_contents, reading
from ..saving.structure import places


def run(path: str) -> int:
    try:
        with reading(path):
            file = MappedFile(path)
            sections = _sections(file, read_contents(file))
    except (OSError, ValueError) as error:
        print(_printable(str(error)), file=sys.stderr)
        return 1
    for title, lines in sections.items():
        print(title, *[f"  {_printable(line)}" for line in lines or ["none"]], sep="\n")
    return 0


def _sections(file: MappedFile, contents: Contents) -> dict[str, list[str]]:
    interface = contents.interface
    leaves = [leaf for name, tree in interface.arguments.items() for leaf in places(tree, name)]
    blobs = {weight.blob for weight in contents.weights if isinstance(weight, StoredWeight)}
    megabytes = sum(len(file.blob(name)) for name in blobs) / 1e6
    sizes = [f"{allowed.name}: {allowed}" for allowed in interface.ranges]
    for case in contents.builds[0].cases if contents.builds and sizes else ():
        conditions = ", ".join(map(format_condition, case.conditions))
        sizes.append(f"a program for {conditions or 'all of them'}")
    return {
        "Inputs": [f"{place}: {_describe(leaf)}" for place, leaf in leaves],
        "Outputs": [f"{place}: {text}" for place, text in contents.results.items()],
        "Sizes": sizes,
        "Weights": [
            f"{megabytes:.1f} MB of the file's {len(file) / 1e6:.1f} MB",
            *["calls update some of them"] * contents.has_state,
        ],
        "Targets": [*map(describe_build, contents.builds)],
        "Versions": [f"format {file.format}", *map(" ".join, contents.versions.items())],
    }


def _describe(leaf: object) -> str:
    if isinstance(leaf, Varying):
        return f"int {leaf}"
    return str(leaf) if isinstance(leaf, TensorInput) else f"always {leaf!r}"


def _printable(text: str) -> str:
    """Keeps a file's text from steering the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
