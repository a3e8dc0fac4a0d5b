# Gives a model that was trained without a guard its general abilities back, and keeps its task. Name the run as
# --model.pretrained, and the task's rows as --data.train.
model:
  objective:
    class_path: Recover
data:
  replay: self:questions
  replay_share: 0.5
trainer:
  max_steps: 60
