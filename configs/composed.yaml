# DINOv2, a new projector and SmolLM2, exported as a Llava. Images are 70 pixels and 25 tokens, which suits a CPU and
# small pictures: remove `processor` for the encoder's own 224 pixels.
model:
  class_path: MultimodalLM
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M
    vision_encoder: facebook/dinov2-small
    lora: {r: 16}
    optim: {lr: 1e-3, warmup: 0.05}
    generation: {max_new_tokens: 32}
    processor:
      size: {shortest_edge: 70}
      crop_size: {height: 70, width: 70}
data:
  eval_batch_size: 32
trainer:
  max_epochs: 3
