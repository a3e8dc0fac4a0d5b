"""The tokenizer of protein models, which has ESM's vocabulary followed by five numbered masks, as in ProtMamba."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

NAME = "protein"
"""The value of `model.tokenizer` that chooses this tokenizer."""
AMINO_ACIDS = "LAGVSERTIDPKQNFYMHWC"
"""The twenty standard residues, in ESM's order."""
MAX_SPANS = 5
"""The most spans that one sequence can hide for fill-in-the-middle training. Each has its own mask token."""

_OTHER_SYMBOLS = "XBUZO.-"  # unknown, ambiguous and rare residues, and the gaps of an alignment
_SPAN_MASKS = [f"<mask-{number}>" for number in range(1, MAX_SPANS + 1)]

TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *AMINO_ACIDS, *_OTHER_SYMBOLS, "<null_1>", "<mask>", *_SPAN_MASKS]
IDS = {token: token_id for token_id, token in enumerate(TOKENS)}
CLS = IDS["<cls>"]
EOS = IDS["<eos>"]
UNK = IDS["<unk>"]
BLANK = IDS["<mask>"]
"""The id that stands for one residue that the model is asked to fill in."""
FIRST_MASK = IDS["<mask-1>"]


def protein_tokenizer() -> PreTrainedTokenizerFast:
    """Build the tokenizer, which makes one token of each residue's letter."""
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=_SPAN_MASKS,
        name_or_path=NAME,
        bos_token="<cls>",
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        mask_token="<mask>",
    )
