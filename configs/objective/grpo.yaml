# Reinforcement learning from rewards. The default reward compares an answer with the row's own, so a supervised file
# can be used as it is. Set model.objective.reward_funcs to another score's name, or to file.py:name.
model:
  objective:
    class_path: GRPO
    init_args: {reward_funcs: [exact_match]}
  optim: {lr: null} # use the objective's default learning rate, and not an earlier recipe's
