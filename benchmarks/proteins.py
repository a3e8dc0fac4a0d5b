"""`configs/protein.yaml` on four families, against the frequencies of tokens. It takes more options of `fit`."""

import sys
import tempfile
import time

import torch
from common import DATA, ROOT, machine, print_table

from lit_ft.cli.fit import TrainerCommand
from lit_ft.processing import proteins
from lit_ft.training.run import run_of


def trained_tokens(data):
    return torch.tensor([label for i in range(len(data)) for label in data.group(i)[0].labels if label != -100])


with tempfile.TemporaryDirectory() as folder:
    options = [
        "-c",
        f"{ROOT}/configs/protein.yaml",
        f"--data.train={DATA}/protein",
        f"--trainer.default_root_dir={folder}",
    ]
    cli, start = TrainerCommand("fit", options + sys.argv[1:]), time.perf_counter()
    cli.trainer.fit(cli.model, cli.datamodule)
    minutes = (time.perf_counter() - start) / 60

[train], (_, held_out) = cli.datamodule.sets["train"], cli.datamodule.sets["val"]
labels, counts = trained_tokens(held_out), trained_tokens(train).bincount(minlength=len(proteins.TOKENS)) + 1.0
is_residue = (torch.arange(len(counts)) > proteins.UNK) & (torch.arange(len(counts)) < proteins.BLANK)
with torch.no_grad():
    batches = [batch.scored for batch in cli.datamodule.eval_loader(held_out)]
    states = [cli.model.network.eval().states(batch.inputs, batch.trained) for batch in batches]
    logits = torch.cat([one.head(one.hidden) for one in states])
lines = []
for name, scores in (("the model", logits), ("frequencies", counts.log().expand_as(logits))):
    among_residues = scores.masked_fill(~is_residue, -torch.inf)[is_residue[labels]], labels[is_residue[labels]]
    lines.append(
        [
            name,
            *(f"{torch.nn.functional.cross_entropy(*pair).exp():.2f}" for pair in ((scores, labels), among_residues)),
        ]
    )
final = run_of(cli.trainer).history.rows[-1]["val/protein_fim/perplexity"]
print(f"{machine()}\n{minutes:.1f} minutes; the run reports a FIM perplexity of {final:.2f}\n")
print_table(["perplexity on held-out proteins", "all FIM tokens", "their residues alone"], lines)
