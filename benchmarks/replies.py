"""How often the text rules misread real replies, against their labels.

python -m benchmarks.replies
"""

import csv
from collections import Counter
from pathlib import Path

from audit import api

FOLDER = Path(__file__).parents[1] / "tests" / "fixtures" / "replies"
ERRORS = ("false no", "false yes", "needlessly unclear")


def rows_of(name):
    with (FOLDER / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def reading_of(row):
    return api.read_reply(api.Settings(model="smolvlm", task=row["task"], target=row["target"]), row["reply"])


def error_of(row):
    """The kind of error that the rule makes on a labelled reply, or None."""
    reading = reading_of(row)
    return None if reading == row["label"] else dict(zip(("no", "yes", "unclear"), ERRORS, strict=True))[reading]


def main():
    rows = rows_of("real.csv")
    print(f"| Part | Task | Replies | Misread | {' | '.join(ERRORS)} |")
    for part, task in sorted({(row["part"], row["task"]) for row in rows}):
        errors = Counter(error_of(row) for row in rows if (row["part"], row["task"]) == (part, task))
        wrong = errors.total() - errors[None]
        kinds = " | ".join(str(errors[kind]) for kind in ERRORS)
        print(f"| {part} | {task} | {errors.total()} | {wrong} ({wrong / errors.total():.1%}) | {kinds} |")
    for row in rows:
        if error := error_of(row):
            print(f"{error}: {row['task']}, {row['target']}: {row['reply']!r}")


if __name__ == "__main__":
    main()
