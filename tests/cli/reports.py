import re


def row(report, label):
    return [float(cell) for cell in re.search(rf"^  {label} +(.*)$", report, re.MULTILINE)[1].split()]
