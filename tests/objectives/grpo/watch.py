"""A callback that notes what the tests compare a GRPO run with."""

from lightning import Callback

from tests import tiny


class Watch(Callback):
    """Keeps the starting weights, and each step's gap between sampler and trainer."""

    def on_train_start(self, trainer, module):
        self.start = tiny.weights(module)
        self.gaps = []
        finish = module.step.finish

        def noting_the_gap():
            metrics = finish()
            self.gaps.append(metrics["train/sampler_gap"])
            return metrics

        module.step.finish = noting_the_gap
