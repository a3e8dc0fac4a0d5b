# Joins DINOv2 to SmolLM2 with a new projector, and exports a Llava model. Each image is 56 pixels wide and takes
# 16 tokens, which suits a CPU and small images. Remove `processor` to use the encoder's own 224 pixels.
model:
  class_path: MultimodalLM
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M
    vision_encoder: facebook/dinov2-small
    lora: {r: 16}
    aligner: {lr_factor: 2}
    optim: {lr: 5e-4, warmup: 0.05}
    generation: {max_new_tokens: 32}
    processor:
      size: {shortest_edge: 56}
      crop_size: {height: 56, width: 56}
data:
  eval_batch_size: 32
trainer:
  max_epochs: 6
  gradient_clip_val: 1.0
