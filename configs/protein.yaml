# A small Llama from scratch, trained to fill in spans of proteins. Give it a folder of families as data.train.
model:
  config:
    model_type: llama
    hidden_size: 96
    intermediate_size: 256
    num_hidden_layers: 3
    num_attention_heads: 4
    max_position_embeddings: 512
    rope_parameters: {rope_type: default, rope_theta: 500.0}
  tokenizer: protein
  optim: {name: muon, lr: 4e-3, warmup: 0.03, weight_decay: 0.01}
data:
  class_path: ProteinData
  init_args:
    train_on: fim
    max_length: 512
    batch_size: 8
    val_split: 0.1
trainer:
  max_epochs: 12
  gradient_clip_val: 1.0
