"""The vocabulary of protein models: ESM's, with five numbered masks after it, as in ProtMamba."""

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

NAME = "protein"
"""What `model.tokenizer` calls it."""
AMINO_ACIDS = "LAGVSERTIDPKQNFYMHWC"
MAX_SPANS = 5
_SPANS = [f"<mask-{number}>" for number in range(1, MAX_SPANS + 1)]
TOKENS = ["<cls>", "<pad>", "<eos>", "<unk>", *AMINO_ACIDS, *"XBUZO.-", "<null_1>", "<mask>", *_SPANS]
IDS = {token: index for index, token in enumerate(TOKENS)}
CLS, EOS, UNK, BLANK, FIRST_MASK = (IDS[token] for token in ("<cls>", "<eos>", "<unk>", "<mask>", "<mask-1>"))


def protein_tokenizer() -> PreTrainedTokenizerFast:
    backend = Tokenizer(models.WordLevel(IDS, unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    roles = {
        "bos_token": "<cls>",
        "pad_token": "<pad>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=_SPANS, name_or_path=NAME, **roles)
