"""Generates `orders.jsonl`, the demo's sample: café orders from templates, each with its ticket as JSON."""

import itertools
import json
import random
from pathlib import Path

DRINKS = ["latte", "espresso", "mocha", "green tea", "cappuccino", "hot chocolate", "americano", "lemonade"]
SIZES = {"small": "S", "medium": "M", "large": "L"}
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
PLACES = {"to go": True, "to take away": True, "for here": False, "at the table": False}
PHRASES = ["Could I get {} {}?", "{} {}, please.", "We would like {} {}.", "Morning! Just {} {}, thanks."]

rng = random.Random(0)
with Path(__file__).with_name("orders.jsonl").open("w", encoding="utf-8") as out:
    for drink, size, count, place in rng.sample(list(itertools.product(DRINKS, SIZES, COUNTS, PLACES)), 204):
        order = rng.choice(PHRASES).format(f"{count} {size} {drink}{'s' * (count != 'one')}", place)
        ticket = {"drink": drink, "size": SIZES[size], "count": COUNTS[count], "takeaway": PLACES[place]}
        row = {"prompt": f"Order: {order[0].upper()}{order[1:]}\nTicket:", "completion": f" {json.dumps(ticket)}"}
        print(json.dumps(row), file=out)
