"""Train `configs/protein.yaml` on four families, and compare its perplexity with that of token frequencies.

Arguments are passed on to `lit-ft fit`.
"""

import sys
import tempfile
import time

import torch
import torch.nn.functional as F
from common import DATA, ROOT, machine, print_table

from lit_ft.cli.fit import TrainerCommand
from lit_ft.processing import proteins
from lit_ft.training.run import run_of


def trained_tokens(sequences):
    """Return the ids of all the tokens that have a label in a set of sequences, as `(tokens,)`."""
    labels = []
    for index in range(len(sequences)):
        labels += [label for label in sequences.group(index)[0].labels if label != -100]
    return torch.tensor(labels)


@torch.no_grad()
def trained_logits(module, loader):
    """Return the model's logits for all the tokens that have a label, as `(tokens, vocabulary)`."""
    batches = [batch.scored for batch in loader]
    outputs = [module.network.eval().states(batch.inputs, batch.trained) for batch in batches]
    return torch.cat([states.head(states.hidden) for states in outputs])


def perplexities(logits, labels):
    """Return the perplexity on all tokens, and on the residues alone when only residues can be predicted."""
    token_ids = torch.arange(logits.shape[-1])
    is_residue = (token_ids > proteins.UNK) & (token_ids < proteins.BLANK)  # (vocabulary,)
    at_residues = is_residue[labels]  # (tokens,)
    residue_logits = logits.masked_fill(~is_residue, -torch.inf)[at_residues]
    return F.cross_entropy(logits, labels).exp(), F.cross_entropy(residue_logits, labels[at_residues]).exp()


def main():
    with tempfile.TemporaryDirectory() as folder:
        recipe = ["-c", f"{ROOT}/configs/protein.yaml"]
        options = [*recipe, f"--data.train={DATA}/protein", f"--trainer.default_root_dir={folder}"]
        cli = TrainerCommand("fit", options + sys.argv[1:])
        start = time.perf_counter()
        cli.trainer.fit(cli.model, cli.datamodule)
        minutes = (time.perf_counter() - start) / 60

    [train] = cli.datamodule.sets["train"]
    _, held_out_fim = cli.datamodule.sets["val"]
    labels = trained_tokens(held_out_fim)
    smoothed_counts = trained_tokens(train).bincount(minlength=len(proteins.TOKENS)) + 1.0
    model_logits = trained_logits(cli.model, cli.datamodule.eval_loader(held_out_fim))
    frequency_logits = smoothed_counts.log().expand_as(model_logits)

    lines = []
    for name, logits in (("the model", model_logits), ("frequencies", frequency_logits)):
        on_all_tokens, on_residues = perplexities(logits, labels)
        lines.append([name, f"{on_all_tokens:.2f}", f"{on_residues:.2f}"])

    reported = run_of(cli.trainer).history.records[-1]["val/protein_fim/perplexity"]
    print(f"{machine()}\n{minutes:.1f} minutes; the run reports a FIM perplexity of {reported:.2f}\n")
    print_table(["perplexity on held-out proteins", "all FIM tokens", "their residues alone"], lines)


if __name__ == "__main__":
    main()
