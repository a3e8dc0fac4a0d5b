"""Build tiny vision-language models with their real processors, and generate images and rows for them."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

FAMILIES = ["llava", "idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %} {% endif %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
_SQUARE = {**_VISION, "image_size": 16, "patch_size": 4, "initializer_range": 0.2}
_SIZE = {"height": 16, "width": 16}


@dataclass
class _Family:
    """The processor of a family of models, and what its config is built from."""

    processor: transformers.ProcessorMixin
    image_marker: str  # what the chat template writes for an image
    config_class: type
    vision_config: dict
    language_type: str | None = None  # the language model's `model_type`; Qwen's configs choose their own
    extra_config: dict = field(default_factory=dict)


class _NoVideo:
    """Lets a Qwen processor do without its video processor, which would need torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def _llava():
    tokenizer = tiny.tokenizer(extra_special_tokens={"image_token": "<image>"})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SIZE)
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    vision = {"model_type": "clip_vision_model", **_SQUARE}
    return _Family(processor, "<image>", transformers.LlavaConfig, vision, "llama")


def _idefics3():
    tags = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(images, tiny.tokenizer(extra_special_tokens=tags), image_seq_len=4)
    extra_config = {"scale_factor": 2, "pad_token_id": None}
    return _Family(processor, "<image>", transformers.Idefics3Config, _SQUARE, "llama", extra_config)


def _gemma3():
    tokens = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    images = transformers.Gemma3ImageProcessorPil(size=_SIZE)
    processor = transformers.Gemma3Processor(images, tiny.tokenizer(extra_special_tokens=tokens), image_seq_length=4)
    return _Family(processor, "<boi>", transformers.Gemma3Config, _SQUARE, "gemma3_text", {"mm_tokens_per_image": 4})


def _qwen(processor_class, config_class, vision):
    tags = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    without_video = type(processor_class.__name__, (_NoVideo, processor_class), {})
    processor = without_video(images, tiny.tokenizer(extra_special_tokens=tags))
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4, **vision}
    image_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return _Family(processor, image_marker, config_class, {**vision, "out_hidden_size": 32})


def _qwen2_5_vl():
    vision = {"window_size": 16, "fullatt_block_indexes": [2]}
    return _qwen(transformers.Qwen2_5_VLProcessor, transformers.Qwen2_5_VLConfig, vision)


def _qwen3_vl():
    vision = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    return _qwen(transformers.Qwen3VLProcessor, transformers.Qwen3VLConfig, vision)


def _qwen3_5():
    return _qwen(transformers.Qwen3VLProcessor, transformers.Qwen3_5Config, {"num_position_embeddings": 16})


_BUILDERS = {
    "llava": _llava,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 1.0,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def processor(family):
    """Return a new processor for a family, with the tiny tokenizer and a short chat template."""
    spec = _BUILDERS[family]()
    spec.processor.chat_template = _TEMPLATE.replace("IMAGE", spec.image_marker)
    return spec.processor


def _config(family, vision_changes):
    """Return the config of a family's tiny model."""
    spec = _BUILDERS[family]()
    tokenizer = spec.processor.tokenizer

    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    text = {**tiny.FAMILIES["llama"], **ids, "head_dim": 8}
    if family == "qwen3_5":
        text |= _HYBRID
    if spec.language_type:
        text["model_type"] = spec.language_type
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}

    image_token = tokenizer.image_token_id if family == "gemma3" else spec.processor.image_token_id
    image_token_field = "image_token_index" if family in ("llava", "gemma3") else "image_token_id"
    vision = {**spec.vision_config, **vision_changes}
    return spec.config_class(
        vision_config=vision, text_config=text, **{image_token_field: image_token}, **spec.extra_config
    )


def model(family, **changes):
    """Build a tiny model of a family, with the same random weights every time. `changes` go to its vision config."""
    config = _config(family, changes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = transformers.AutoModelForImageTextToText.from_config(config)
        if family == "gemma3":  # it starts at zero, where images would not matter
            torch.nn.init.normal_(built.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
        for layer in built.modules():
            if hasattr(layer, "A_log"):  # normalizing a head that is almost zero would magnify rounding
                layer.norm.variance_epsilon = 1e-2
    return built


def save(family, folder, **changes):
    """Save a tiny model in `folder`, with its processor unless that is Qwen's, and return the folder as a string."""
    model(family, **changes).save_pretrained(folder)
    if "qwen" not in family:
        processor(family).save_pretrained(folder)
    return str(folder)


def save_encoder(folder, **changes):
    """Save a tiny DINOv2 image encoder and its image processor in `folder`, and return the folder as a string."""
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**{**_SQUARE, **changes})).save_pretrained(folder)
    transformers.BitImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SIZE).save_pretrained(folder)
    return str(folder)


def image(seed, size=None):
    """Return an image of noise that follows from the seed, as does its size if there is no `(width, height)`."""
    width, height = size or random.Random(seed).choice([(24, 16), (16, 32), (24, 24)])
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def rows(count):
    """Generate rows with no image, one or two. Some have the same text and other images, and some the same image."""
    image_seeds = ([0], [1], [], [0], [2, 2], [3, 0], [])
    generated = tiny.rows(count, longest=4)
    for index, row in enumerate(generated):
        row["images"] = [image(seed) for seed in image_seeds[index % len(image_seeds)]]
        row["prompt"] = "the cat" + "<image>" * len(row["images"]) + row["prompt"]
    return generated


def encode(processor, row, reply=True):
    """Encode a row as transformers documents it, with the processor's own template and batch.

    Return the ids, the labels and the model's other inputs. With `reply=False`, return the prompt's inputs alone.
    """
    first, *rest = row["prompt"].split("<image>")
    content = [{"type": "text", "text": first}]
    for text in rest:
        content += [{"type": "image"}, {"type": "text", "text": text}]
    question = [{"role": "user", "content": content}]
    answer = [{"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]}]
    images = [row["images"]] if row["images"] else None

    def process(text):
        return processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt")

    prompt = process(processor.apply_chat_template(question, add_generation_prompt=True))
    if not reply:
        return prompt

    whole = process(processor.apply_chat_template(question + answer))
    ids = whole.pop("input_ids")
    is_reply = torch.arange(ids.shape[1]) >= prompt["input_ids"].shape[1]
    return ids, ids.where(is_reply, -100), dict(whole)
