"""A model whose own code can't run on quantized weights is refused before training."""

import pytest

from lit_ft import CausalLM, FineTuneData, UsageError
from tests import tiny

pytest.importorskip("bitsandbytes")


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_model_that_reads_a_quantized_weight_itself_is_refused(saved, quantize):
    module = CausalLM(saved("mamba"), quantize=quantize, lora={"r": 2})
    with pytest.raises(UsageError, match=r"fails on quantized weights .* Remove model\.quantize"):
        tiny.trainer().fit(module, FineTuneData(tiny.rows(2)))
