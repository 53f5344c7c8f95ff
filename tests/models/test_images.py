"""Images, as users store them, reach the prompt; those that cannot are named before the run."""

import base64
import io
import json

import families
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rlhf import data
from rlhf.config.inputs import DataConfig
from rlhf.errors import InputError
from rlhf.models import Source, vision

PNG, OTHER = families.picture(1), families.picture(2)
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return Source("model.path", families.save(tmp_path_factory.mktemp("model"), "qwen3_vl"))


@pytest.fixture
def load(source, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    (tmp_path / "b.png").write_bytes(OTHER)

    def run(rows, name="d.jsonl", **keys):
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
        else:
            text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
            (tmp_path / name).write_text(text)
        config = DataConfig(train=str(tmp_path / name), **keys)
        run.renderer = data.Renderer(source.tokenizer(), config, None, source)
        return data.load(config, run.renderer, 0)

    return run


def asked(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("d.jsonl", [{"prompt": "What?", "image": "a.png"}]),
        ("d.jsonl", [{"prompt": "<image>What?", "Images": [{"image": "file://a.png"}]}]),
        ("d.jsonl", [{"prompt": asked({"type": "image"}), "images": [URL]}]),
        ("d.jsonl", [{"messages": asked({"type": "image_url", "image_url": {"url": URL}})}]),
        ("d.jsonl", [{"messages": asked({"type": "image", "path": "a.png"})}]),
        ("d.jsonl", [{"prompt": asked({"type": "image", "index": 0}), "images": ["a.png"]}]),
        ("d.csv", 'question;images\nWhat?;"[""a.png""]"\n'),
        ("d.parquet", [{"prompt": "What?", "image": {"bytes": PNG, "path": "gone.png"}}]),
        ("d.parquet", [{"prompt": asked({"type": "image", "text": None}), "images": [PNG]}]),
    ],
)
def test_every_layout_gives_the_same_prompt(load, name, rows):
    loaded = load(rows, name)
    load.renderer.fill_in(prompt := loaded.train[0])
    shown = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>What?"
    text = f"<|start|>user\n{shown}<|end|>\n<|start|>assistant\n"
    assert prompt.images == (PNG,) and load.renderer.tokenizer.decode(prompt.ids) == text
    assert loaded.has_images and not any("does not read" in note for note in loaded.notes)


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"images": ["gone.png"]}, {}, "cannot read the image gone.png: No such file"),
        ({"images": ["d.jsonl"]}, {}, "no known format"),
        ({"images": [URL[:202]]}, {}, "an image is broken"),
        ({"images": ["https://example.org/a.png"]}, {}, "is not fetched"),
        ({"images": [{"image": "a.png", "max_pixels": 9}]}, {}, "its own max_pixels"),
        (
            {"prompt": asked({"type": "image", "path": "b.png"}), "images": ["a.png"]},
            {},
            "one kind",
        ),
        ({"images": [None]}, {}, "an image is missing"),
        ({"prompt": "<image>What?"}, {}, "1 <image> marks, but the row has 0 images"),
        ({"prompt": asked({"type": "image"})}, {}, "an image is missing"),
        ({"prompt": asked({"type": "video", "path": "a"})}, {}, "video and sound are not"),
        ({"images": ["a.png"] * 9}, {"max_prompt_tokens": 40}, "can shrink images"),
        ({"images": ["a.png"] * 9}, {"max_prompt_tokens": 40, "overlong": "cut_left"}, "be cut"),
    ],
)
def test_a_bad_image_names_its_row(load, row, keys, message):
    with pytest.raises(InputError, match=f"d.jsonl line 2: .*{message}"):
        load([{"prompt": "What?", "images": ["a.png"]}, {"prompt": "What?"} | row], **keys)


def test_images_under_another_name_are_never_left_out_in_silence(load):
    rows = [{"prompt": "<image>What?", "decoded_image": "a.png"}]
    with pytest.raises(InputError, match=r"line 1: .*data\.image_key=decoded_image"):
        load(rows)
    assert load(rows, image_key="decoded_image").train[0].images == (PNG,)
    assert load([{"prompt": "What is SVG's <image>?"}]).train[0].images == ()


def test_a_decompression_bomb_names_its_row(load, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(InputError, match="line 1: an image is too large"):
        load([{"prompt": "What?", "image": "a.png"}])


def test_one_question_about_two_images_is_two_prompts(load):
    rows = [{"prompt": "What?", "image": name} for name in ("a.png", "b.png") * 3]
    loaded = load(rows, holdout=1)
    assert len(loaded.train) == 3 and loaded.val[0].images != loaded.train[0].images


def test_an_image_is_read_as_a_viewer_shows_it():
    turned, exif = Image.new("RGBA", (2, 1), (0, 0, 0, 0)), Image.Exif()
    turned.putpixel((0, 0), (255, 0, 0, 255))
    exif[0x0112] = 6  # To be turned clockwise.
    turned.save(file := io.BytesIO(), "PNG", exif=exif)
    image = vision.decode(file.getvalue())
    assert [image.getpixel((0, y)) for y in (0, 1)] == [(255, 0, 0), (255, 255, 255)]
    deep = vision.decode(vision.encode(Image.new("I;16", (1, 1), 0x8000)))
    assert deep.getpixel((0, 0)) == (128, 128, 128)
