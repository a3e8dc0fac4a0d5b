"""A user's objective that trains on its own samples."""

from lit_ft import Objective
from lit_ft.common.batch import IGNORE, Encoded
from lit_ft.generation.sampler import Request, SamplingParams


def reward(token_ids):
    return sum(token_ids) % 3


class BestOfTwo(Objective):
    """Samples two answers to each prompt, and trains on the better one, weighted by its lead. A tie is left out."""

    def prepare_step(self, groups, context):
        prompts = [sequence.input_ids[: sequence.labels.count(IGNORE)] for [sequence] in groups]
        requests = [
            Request((index, sample), prompt, SamplingParams(max_new_tokens=4), context.seed(index, sample))
            for index, prompt in enumerate(prompts)
            for sample in range(2)
        ]
        answers = {completion.key: completion.token_ids for completion in context.sampler.generate(requests)}

        prepared = []
        for index, prompt in enumerate(prompts):
            worse, better = sorted([answers[index, 0], answers[index, 1]], key=reward)
            if lead := reward(better) - reward(worse):
                labels = [IGNORE] * len(prompt) + better
                prepared.append([Encoded(index, prompt + better, labels, fields={"lead": lead})])
        return prepared

    def counts(self, group):
        return {"leads": group[0].fields.get("lead", 1)}

    def __call__(self, output, batch):
        return {"loss": (-output.sequence_log_probs * batch.sequence_field("lead").to(output.device), "leads")}

    def validate(self, output, batch):
        return {"loss": (-output.sequence_log_probs, "leads")}
