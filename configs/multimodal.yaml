# Trains SmolVLM with LoRA on its language model. Each image is 256 pixels wide and takes 16 tokens, which suits a CPU
# and small images. Remove `processor` to use the model's own 1,142 tokens for each image.
model:
  class_path: MultimodalLM
  init_args:
    pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
    lora: {r: 16}
    aligner: {lr_factor: 0.1}
    optim: {lr: 1e-3, warmup: 0.05}
    generation: {max_new_tokens: 32}
    processor:
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
data:
  eval_batch_size: 32
trainer:
  max_epochs: 4
