# Distils a teacher into the model. Name the teacher with --model.objective.teacher.
model:
  objective:
    class_path: Distill
    init_args: {divergence: forward, weight: 0.9}
