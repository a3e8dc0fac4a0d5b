"""GRPO as a plain loop over one recorded sample at a time, with transformers' own forward pass."""

import copy

import torch


def advantages_of(rewards, size, scaling):
    rewards = torch.tensor([torch.nan if reward is None else reward for reward in rewards], dtype=torch.float64)
    advantages = []
    for group in rewards.split(size):
        compared = rewards if scaling == "batch" else group
        std = compared[~compared.isnan()].std() if (~compared.isnan()).sum() > 1 else 0
        advantages += ((group - group.nanmean()) / (1 if scaling == "none" else std + 1e-4)).nan_to_num().tolist()
    return advantages


def log_probs_of(model, prompt_ids, completion_ids, temperature):
    logits = model(torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion_ids)), completion_ids]


def train(model, tokenizer, calls, options, lr, sampler_log_probs=None):
    """Take SGD steps on the samples that a `Recorded` reward has seen, with the settings of the objective `options`.

    `sampler_log_probs(draw, prompt_ids, ids)` gives what a remote sampler said of its tokens.
    """
    model.eval()
    start = copy.deepcopy(model)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr)
    for draw, call in enumerate(calls):
        advantages = advantages_of(call["rewards"], options.num_generations, options.scale_rewards)
        samples = list(zip(map(tokenizer.encode, call["prompts"]), call["completion_ids"], advantages, strict=True))
        if options.mask_truncated_completions:
            samples = [sample for sample in samples if sample[1][-1] == tokenizer.eos_token_id]
        sampler = copy.deepcopy(model)

        for _ in range(options.num_iterations):
            for prompt_ids, ids, advantage in samples:
                new, old, reference = (
                    log_probs_of(scorer, prompt_ids, ids, options.temperature) for scorer in (model, sampler, start)
                )
                ratio = (new - old.detach()).exp()
                clipped = ratio.clamp(1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon))
                gap = reference.detach() - new
                losses = -torch.min(ratio * advantage, clipped * advantage)
                if sampler_log_probs:
                    weights = old.detach().exp() / torch.tensor(sampler_log_probs(draw, prompt_ids, ids)).exp()
                    losses = losses * torch.tensor([weight if 0.5 <= weight <= 5 else 0 for weight in weights.tolist()])
                losses = losses + options.beta * (gap.exp() - gap - 1) * ratio
                divisor = {
                    "dapo": sum(len(sample[1]) for sample in samples),
                    "grpo": len(ids) * len(advantages),
                    "dr_grpo": options.max_completion_length * len(advantages),
                }[options.loss_type]
                (losses.sum() / divisor).backward()
            optimizer.step()
            optimizer.zero_grad()
