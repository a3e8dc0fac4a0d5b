"""Generate `orders.jsonl`, the demo's sample: café orders from templates, each with its ticket as JSON."""

import itertools
import json
import random
from pathlib import Path

DRINKS = ["latte", "espresso", "mocha", "green tea", "cappuccino", "hot chocolate", "americano", "lemonade"]
SIZES = {"small": "S", "medium": "M", "large": "L"}
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
PLACES = {"to go": True, "to take away": True, "for here": False, "at the table": False}
PHRASES = ["Could I get {} {}?", "{} {}, please.", "We would like {} {}.", "Morning! Just {} {}, thanks."]
ROW_COUNT = 204


def make_row(phrase, drink, size, count, place):
    """Return a row whose prompt is an order in the words of `phrase`, and whose completion is its ticket."""
    drinks = drink if count == "one" else f"{drink}s"
    order = phrase.format(f"{count} {size} {drinks}", place)
    ticket = {"drink": drink, "size": SIZES[size], "count": COUNTS[count], "takeaway": PLACES[place]}
    return {"prompt": f"Order: {order[0].upper()}{order[1:]}\nTicket:", "completion": f" {json.dumps(ticket)}"}


rng = random.Random(0)
possible_orders = list(itertools.product(DRINKS, SIZES, COUNTS, PLACES))
with Path(__file__).with_name("orders.jsonl").open("w", encoding="utf-8") as file:
    for drink, size, count, place in rng.sample(possible_orders, ROW_COUNT):
        row = make_row(rng.choice(PHRASES), drink, size, count, place)
        print(json.dumps(row), file=file)
