"""Run a notebook's code without Jupyter, and save each figure that it shows.

python -m tests.helpers.run_notebook NOTEBOOK FOLDER
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def code_cells(notebook):
    cells = json.loads(Path(notebook).read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def main(notebook, folder):
    name, shown = Path(notebook).stem, []

    def show():
        shown.append(Path(folder, f"{name}_{len(shown) + 1}.png"))
        plt.savefig(shown[-1], dpi=70, bbox_inches="tight")
        plt.close()

    plt.switch_backend("agg")
    plt.show, variables = show, {"__name__": "__main__"}
    for number, source in enumerate(("".join(cell["source"]) for cell in code_cells(notebook)), 1):
        exec(compile(source, f"{name}, cell {number}", "exec"), variables)


if __name__ == "__main__":
    main(*sys.argv[1:])
