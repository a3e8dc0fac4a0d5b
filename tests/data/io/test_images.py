import base64
import io
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from lit_ft import FineTuneData, MultimodalLM, UsageError
from lit_ft.processing import images
from lit_ft.processing.images import LazyImage
from tests import tiny, tiny_vision
from tests.data.helpers import load, sequences

IMAGE = tiny_vision.image(0, (24, 16))
PAIR = {"prompt": "the cat", "completion": "sat"}


def as_bytes(image, kind="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


@pytest.fixture(scope="module")
def model():
    return MultimodalLM(tiny_vision.model("qwen3_vl"), processor=tiny_vision.processor("qwen3_vl"))


def read(model, rows, **options):
    data = FineTuneData(rows, **options)
    data.load(model, ("train",))
    return data


def test_every_way_of_giving_an_image_gives_the_same_example(model):
    Path("set/images").mkdir(parents=True)
    IMAGE.save("set/images/a.png")
    path = "images/a.png"
    uri = "data:image/png;base64," + base64.b64encode(as_bytes(IMAGE)).decode()

    def dialogue(image_part):
        content = [image_part, {"type": "text", "text": "the cat"}]
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "sat"}]}

    turns = [{"from": "human", "value": "<image>\nthe cat"}, {"from": "gpt", "value": "sat"}]
    rows = [
        {**PAIR, "image": path},
        {**PAIR, "images": [uri]},
        {"conversations": turns, "image": path},
        dialogue({"type": "image", "image": path}),
        dialogue({"type": "image_url", "image_url": {"url": uri}}),
        {**dialogue({"type": "image"}), "images": [path]},
    ]
    table = datasets.Dataset.from_list([{**PAIR, "image": IMAGE}])
    table.to_parquet("set/table.parquet")
    Path("set/sheet.csv").write_text('prompt,completion,images\nthe cat,sat,"[""images/a.png""]"\n')
    sets = {"file": tiny.write_jsonl("set/a.jsonl", rows), "table": table, "objects": [{**PAIR, "image": IMAGE}]}
    encoded = sequences(read(model, {**sets, "parquet": "set/table.parquet", "csv": "set/sheet.csv"}))
    ids, labels, _ = tiny_vision.encode(
        model.spec.vision.processor, {**PAIR, "prompt": "<image>the cat", "images": [IMAGE]}
    )
    assert [(sequence.input_ids, sequence.labels) for sequence in encoded] == [
        (ids[0].tolist(), labels[0].tolist())
    ] * 10
    assert {sequence.images[0].decode().tobytes() for sequence in encoded} == {IMAGE.tobytes()}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_decides_the_pixels_and_the_tokens(model, kind):
    exif = Image.Exif()
    exif[274] = 6
    [sequence] = sequences(read(model, [{**PAIR, "image": as_bytes(IMAGE, kind, exif=exif)}]))
    assert sequence.images[0].decode().size == (16, 24)
    assert model.spec.vision.inputs(sequence.images[0])["image_grid_thw"].tolist() == [[1, 6, 4]]


@pytest.mark.parametrize(
    ("image", "kind", "expected"),
    [
        (Image.new("L", (2, 2), 100), "PNG", (100, 100, 100)),
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("RGB", (2, 2), "blue").convert("P"), "GIF", (0, 0, 255)),
        (Image.fromarray(np.full((2, 2), 100 * 257, dtype=np.uint16)), "PNG", (100, 100, 100)),
        (Image.new("F", (2, 2), 0.2), "TIFF", (51, 51, 51)),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_any_colour_mode_becomes_the_rgb_that_a_person_sees(image, kind, expected):
    assert LazyImage(as_bytes(image, kind)).decode().getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "gone.png"}, "gone.png does not exist"),
        ({"image": b"text"}, "is not an image"),
        ({"image": as_bytes(IMAGE)[:200]}, "can't be read"),
        ({"image": as_bytes(Image.new("L", (200, 200)))}, "more than 10,000 pixels"),
        ({"image": "https://example.com/a.png"}, "is a URL"),
        ({"image": 3}, "must be a path"),
        ({"prompt": "<image> <image>"}, "has 1 image and 2 <image> markers"),
        ({"prompt": "<image>", "image": None}, "has 0 images and 1 <image> marker"),
        ({"completion": "<image>"}, "image in a reply"),
        ({"prompt": "<|image_pad|>"}, "the model's own"),
        ({"prompt": " the" * 46 + "<image>"}, "would cut an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_before_training(model, changes, message, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 10_000)
    rows = [{**PAIR, "image": IMAGE}, {**PAIR, "image": IMAGE, **changes}]
    with pytest.raises(UsageError, match=f"train row 2: .*{message}"):
        read(model, rows, max_length=56)
    assert len(sequences(read(model, rows, max_length=56, bad_rows="skip"))) == 1


def test_the_cache_notices_an_image_that_changed_or_went(model):
    rows = tiny.write_jsonl("a.jsonl", [{**PAIR, "image": "a.png"}])
    keys = set()
    for seed in range(2):
        tiny_vision.image(seed).save("a.png")
        keys.add(sequences(read(model, rows))[0].images[0].key)
    assert len(keys) == 2
    Path("a.png").unlink()
    with pytest.raises(UsageError, match="does not exist"):
        read(model, rows)


def test_a_text_model_refuses_images_and_takes_a_marker_as_text():
    with pytest.raises(UsageError, match="MultimodalLM"):
        load([{**PAIR, "image": IMAGE}])
    assert len(sequences(load([{**PAIR, "prompt": "<image>"}]))) == 1


def test_the_preview_shows_images(model):
    preview = FineTuneData([{**PAIR, "image": IMAGE}]).preview(model)
    assert "[an embedded image: 6 tokens]" in preview.text()
    assert "<|image_pad|>×6" in preview.text()
    assert '<img src="data:image/jpeg' in preview._repr_html_()
