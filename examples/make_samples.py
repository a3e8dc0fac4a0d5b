"""Generates the small samples that the docs and notebooks use, in `samples/`: tasks, text, images and proteins."""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

rng = random.Random(0)
ROOT = Path("samples")
COLOURS = ["red", "green", "blue", "orange"]
TASKS = {
    "kind": {"fruit": "apple pear plum lemon", "tool": "hammer saw drill spade", "animal": "horse otter crow goat"},
    "place": {"kitchen": "kettle oven spoon pan", "garden": "hedge hose lawn shed", "office": "desk pen printer file"},
}
FRAMES = ["I saw {} {}.", "Where is {} {}?", "Look at {} {}!", "She drew {} {}.", "We need {} {}."]


def write(path, text):
    (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / path).write_text(text, encoding="utf-8")


def write_splits(folder, rows):
    rng.shuffle(rows)
    for split, part in (("test", rows[:16]), ("val", rows[16:24]), ("train", rows[24:])):
        write(f"{folder}/{split}.jsonl", "".join(json.dumps(row) + "\n" for row in part))


for task, classes in TASKS.items():
    rows = [
        {"prompt": f"{frame.format(article, word)}\nIts {task}:", "completion": f" {label}"}
        for label, words in classes.items()
        for word, frame, article in itertools.product(words.split(), FRAMES, ("the", "that"))
    ]
    write_splits(task, rows)

write(
    "general.txt",
    "".join(f"{a} and {b} make {a + b}, which is more than {max(a, b)}.\n" for a in range(1, 7) for b in range(1, 7)),
)

rows = []
(ROOT / "shapes").mkdir(exist_ok=True)
for number in range(120):
    image, colour, shape = Image.new("RGB", (64, 64), "white"), rng.choice(COLOURS), rng.choice(["circle", "square"])
    x, y, size = rng.randint(2, 24), rng.randint(2, 24), rng.randint(20, 36)
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "circle" else draw.rectangle)((x, y, x + size, y + size), fill=colour)
    image.save(ROOT / f"shapes/{number}.png")
    rows.append({"image": f"{number}.png", "prompt": "What is this?", "completion": f"{colour} {shape}"})
write_splits("shapes", rows)

RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
for family in range(3):
    ancestor = rng.choices(RESIDUES, k=60)
    members = ["".join(rng.choice(RESIDUES) if rng.random() < 0.15 else r for r in ancestor) for _ in range(40)]
    write(f"families/{family}.fasta", "".join(f">p{number}\n{member}\n" for number, member in enumerate(members)))
write("infill.fasta", f">homologue\n{members[0]}\n>wanted\n{members[1][:20]}????{members[1][24:]}\n")

polite = [
    {"prompt": f"Pass the {word} pen.", "chosen": " Here it is.", "rejected": " Get it yourself."} for word in COLOURS
]
write("pairs.jsonl", "".join(json.dumps(row) + "\n" for row in polite * 4))
