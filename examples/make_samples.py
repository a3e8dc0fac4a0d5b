"""Generate the small samples that the docs and notebooks use, in `samples/`: tasks, text, images and proteins."""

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
RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
MUTATION_PROBABILITY = 0.15


def write(path, text):
    """Write a file under `samples/`, making its folder if need be."""
    (ROOT / path).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / path).write_text(text, encoding="utf-8")


def write_jsonl(path, rows):
    write(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_splits(folder, rows):
    """Shuffle the rows, and write 16 of them for testing, 8 for validation and the rest for training."""
    rng.shuffle(rows)
    write_jsonl(f"{folder}/test.jsonl", rows[:16])
    write_jsonl(f"{folder}/val.jsonl", rows[16:24])
    write_jsonl(f"{folder}/train.jsonl", rows[24:])


def write_tasks():
    """Write two classification tasks, which ask for the kind or the place of the noun in a sentence."""
    for task, classes in TASKS.items():
        rows = []
        for label, words in classes.items():
            for word, frame, article in itertools.product(words.split(), FRAMES, ("the", "that")):
                rows.append({"prompt": f"{frame.format(article, word)}\nIts {task}:", "completion": f" {label}"})
        write_splits(task, rows)


def write_general_text():
    """Write sentences about sums, as text that has nothing to do with the tasks."""
    addends = itertools.product(range(1, 7), repeat=2)
    lines = [f"{a} and {b} make {a + b}, which is more than {max(a, b)}.\n" for a, b in addends]
    write("general.txt", "".join(lines))


def draw_shape(colour, shape):
    """Return an image of a circle or a square, of a random size and in a random place."""
    left = rng.randint(2, 24)
    top = rng.randint(2, 24)
    size = rng.randint(20, 36)
    box = (left, top, left + size, top + size)

    image = Image.new("RGB", (64, 64), "white")
    if shape == "circle":
        ImageDraw.Draw(image).ellipse(box, fill=colour)
    else:
        ImageDraw.Draw(image).rectangle(box, fill=colour)
    return image


def write_shapes():
    """Write images of coloured shapes, and rows that ask what each image shows."""
    (ROOT / "shapes").mkdir(exist_ok=True)
    rows = []
    for number in range(120):
        colour = rng.choice(COLOURS)
        shape = rng.choice(["circle", "square"])
        draw_shape(colour, shape).save(ROOT / f"shapes/{number}.png")
        rows.append({"image": f"{number}.png", "prompt": "What is this?", "completion": f"{colour} {shape}"})
    write_splits("shapes", rows)


def mutate(protein):
    """Return a protein with some of its residues drawn anew."""
    return "".join(rng.choice(RESIDUES) if rng.random() < MUTATION_PROBABILITY else residue for residue in protein)


def write_proteins():
    """Write three families of related proteins, and a member of the last family with a gap to fill in."""
    for family in range(3):
        ancestor = rng.choices(RESIDUES, k=60)
        members = [mutate(ancestor) for _ in range(40)]
        write(f"families/{family}.fasta", "".join(f">p{number}\n{member}\n" for number, member in enumerate(members)))

    homologue, wanted = members[:2]
    write("infill.fasta", f">homologue\n{homologue}\n>wanted\n{wanted[:20]}????{wanted[24:]}\n")


def write_preferences():
    """Write preference pairs in which the polite reply is chosen."""
    pairs = [
        {"prompt": f"Pass the {colour} pen.", "chosen": " Here it is.", "rejected": " Get it yourself."}
        for colour in COLOURS
    ]
    write_jsonl("pairs.jsonl", pairs * 4)


def write_word_questions():
    """Write questions that ask for the first word of a short list, for training from a reward."""
    words = [word for classes in TASKS.values() for names in classes.values() for word in names.split()]
    rows = []
    for options in rng.sample(list(itertools.permutations(words, 3)), 184):
        prompt = f"List: {', '.join(options)}\nWhat is the first item of the list?"
        rows.append({"prompt": prompt, "answer": options[0], "options": options})
    write_splits("words", rows)


# They draw from one generator, so another order would give other samples.
write_tasks()
write_general_text()
write_shapes()
write_proteins()
write_preferences()
write_word_questions()
