# Trains a small transformer from scratch to fill in spans of proteins. Set data.train to a folder of families.
# GPT-2 learns an embedding for each position, so a moved residue still knows where it belongs in its protein.
model:
  config:
    model_type: gpt2
    n_embd: 64
    n_inner: 128
    n_layer: 2
    n_head: 2
    n_positions: 512
    activation_function: relu
    attn_pdrop: 0.0
    embd_pdrop: 0.0
    resid_pdrop: 0.0
    tie_word_embeddings: false
  tokenizer: protein
  pass_tokens: 4096
  optim: {name: muon, lr: 6e-3, warmup: 0.03, weight_decay: 0.01}
data:
  class_path: ProteinData
  init_args:
    train_on: fim
    max_length: 512
    batch_size: 8
    val_split: 0.1
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
  gradient_clip_val: 1.0
