"""Tiny vision-language models with their real processors, and generated images."""

import random

import numpy as np
import torch
import transformers as t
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


class _NoVideo:
    """Qwen's processors demand a video processor, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        return None


def _llava():
    tokenizer = tiny.tokenizer(extra_special_tokens={"image_token": "<image>"})
    images = t.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SIZE)
    processor = t.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    return processor, "<image>", t.LlavaConfig, {"model_type": "clip_vision_model", **_SQUARE}, "llama", {}


def _idefics3():
    tags = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]
    images = t.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = t.Idefics3Processor(images, tiny.tokenizer(extra_special_tokens=tags), image_seq_len=4)
    return processor, "<image>", t.Idefics3Config, _SQUARE, "llama", {"scale_factor": 2, "pad_token_id": None}


def _gemma3():
    tokens = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    processor = t.Gemma3Processor(
        t.Gemma3ImageProcessorPil(size=_SIZE), tiny.tokenizer(extra_special_tokens=tokens), image_seq_length=4
    )
    return processor, "<boi>", t.Gemma3Config, _SQUARE, "gemma3_text", {"mm_tokens_per_image": 4}


def _qwen(kind, config, vision):
    tags = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    images = t.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    processor = type(kind.__name__, (_NoVideo, kind), {})(images, tiny.tokenizer(extra_special_tokens=tags))
    vision = {"depth": 3, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4, **vision}
    return processor, "<|vision_start|><|image_pad|><|vision_end|>", config, {**vision, "out_hidden_size": 32}, None, {}


_PARTS = {
    "llava": _llava,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "qwen2_5_vl": lambda: _qwen(
        t.Qwen2_5_VLProcessor, t.Qwen2_5_VLConfig, {"window_size": 16, "fullatt_block_indexes": [2]}
    ),
    "qwen3_vl": lambda: _qwen(
        t.Qwen3VLProcessor, t.Qwen3VLConfig, {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    ),
    "qwen3_5": lambda: _qwen(t.Qwen3VLProcessor, t.Qwen3_5Config, {"num_position_embeddings": 16}),
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "partial_rotary_factor": 1.0}
_HYBRID |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def processor(family):
    made, image, *_ = _PARTS[family]()
    made.chat_template = _TEMPLATE.replace("IMAGE", image)
    return made


def model(family, **changes):
    made, _, kind, vision, language, more = _PARTS[family]()
    vision = {**vision, **changes}
    ids = {"vocab_size": len(made.tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    text = {**tiny.FAMILIES["llama"], **ids, "head_dim": 8, **(_HYBRID if family == "qwen3_5" else {})}
    text |= (
        {"model_type": language}
        if language
        else {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}}
    )
    token = made.tokenizer.image_token_id if family == "gemma3" else made.image_token_id
    named = "image_token_index" if family in ("llava", "gemma3") else "image_token_id"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        built = t.AutoModelForImageTextToText.from_config(
            kind(vision_config=vision, text_config=text, **{named: token}, **more)
        )
        if family == "gemma3":  # it starts at zero, where images would not matter
            torch.nn.init.normal_(built.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
        for layer in built.modules():
            if hasattr(layer, "A_log"):  # normalizing a head that is almost zero would magnify rounding
                layer.norm.variance_epsilon = 1e-2
    return built


def save(family, folder, **changes):
    model(family, **changes).save_pretrained(folder)
    if "qwen" not in family:
        processor(family).save_pretrained(folder)
    return str(folder)


def save_encoder(folder, **changes):
    torch.manual_seed(0)
    t.Dinov2Model(t.Dinov2Config(**{**_SQUARE, **changes})).save_pretrained(folder)
    t.BitImageProcessorPil(size={"shortest_edge": 16}, crop_size=_SIZE).save_pretrained(folder)
    return str(folder)


def image(seed, size=None):
    width, height = size or random.Random(seed).choice([(24, 16), (16, 32), (24, 24)])
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def rows(count):
    """With no image, one or two. Some have the same text and other images, and some the same image."""
    made = tiny.rows(count, longest=4)
    for index, row in enumerate(made):
        row["images"] = [image(seed) for seed in ([0], [1], [], [0], [2, 2], [3, 0], [])[index % 7]]
        row["prompt"] = "the cat" + "<image>" * len(row["images"]) + row["prompt"]
    return made


def encode(processor, row, reply=True):
    """As transformers documents it: the processor's own template and batch."""
    first, *rest = row["prompt"].split("<image>")
    content = [{"type": "text", "text": first}]
    for text in rest:
        content += [{"type": "image"}, {"type": "text", "text": text}]
    question = [{"role": "user", "content": content}]
    answer = [{"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]}]
    texts = [
        processor.apply_chat_template(question, add_generation_prompt=True),
        processor.apply_chat_template(question + answer),
    ]
    images = [row["images"]] if row["images"] else None
    prompt, whole = (
        processor(images=images, text=[text], add_special_tokens=False, return_tensors="pt") for text in texts
    )
    if not reply:
        return prompt
    ids = whole.pop("input_ids")
    return ids, ids.where(torch.arange(ids.shape[1]) >= prompt["input_ids"].shape[1], -100), dict(whole)
