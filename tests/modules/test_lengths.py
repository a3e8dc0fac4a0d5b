"""A row gives the same result alone as beside one that is past every length at which the model changes."""

import pytest
import torch
import transformers

from lit_ft import CausalLM, FineTuneData
from lit_ft.common.batch import Batch
from lit_ft.compute.network import Route
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Blanks, Request, SamplingParams
from tests import architectures, reference, tiny

SWITCH = 16
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0, 5.0, 7.0, 9.0],
    "original_max_position_embeddings": SWITCH,
}
PHI3 = {"rope_parameters": LONGROPE, "original_max_position_embeddings": SWITCH, "max_position_embeddings": 128}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 100.0}
# Layers that take their frequencies from the length of the whole pass.
BY_LENGTH = {
    "phi3": PHI3,
    "phimoe": {**PHI3, "rope_parameters": {**LONGROPE, "short_mscale": 1.0, "long_mscale": 1.5}},
    "gemma3_text": {
        "rope_parameters": {"full_attention": LONGROPE, "sliding_attention": PLAIN_ROPE},
        "layer_types": ["sliding_attention", "full_attention"],
        "head_dim": 8,
    },
    "llama": {
        "rope_parameters": {**PLAIN_ROPE, "rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": SWITCH,
    },
}


def tokens(length):
    """Return a sequence of this length. It begins with every shorter one, so that packing would share them."""
    return [5 + (7 * position) % 200 for position in range(length)]


def save_by_length(family):
    """Save a model of `BY_LENGTH`, and return its folder."""
    ids = {"vocab_size": len(tiny.tokenizer()), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **{**tiny.FAMILIES["llama"], **ids, **BY_LENGTH[family]})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return "base"


def engine_of(folder, packing="auto"):
    engine = CausalLM(folder, tokenizer=tiny.tokenizer()).engine
    engine.prepare(packing, training=False)
    return engine


def batch_of(lengths):
    ids = torch.tensor([tokens(max(lengths))] * len(lengths))
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return Batch.from_collated({"input_ids": ids, "attention_mask": is_real.long(), "labels": ids.where(is_real, -100)})


def losses(engine, lengths, route=None):
    """Return the loss of each sequence, from one pass over them all."""
    batch = batch_of(lengths)

    def logits():
        states = engine.network.states(batch.inputs, batch.trained, route)
        return states.head(states.hidden)

    token_losses = torch.nn.functional.cross_entropy(engine.infer(logits), batch.targets, reduction="none")
    return [float(row.mean()) for row in token_losses.split([length - 1 for length in lengths])]


@torch.no_grad()
def plain_losses(folder, lengths):
    """Return the loss of each sequence alone. The shortest go first, since dynamic RoPE remembers the longest."""
    model = reference.load(folder)
    sequences = {length: torch.tensor([tokens(length)]) for length in sorted(lengths)}
    by_length = {length: float(reference.model_loss(model, ids, ids)) for length, ids in sequences.items()}
    return [by_length[length] for length in lengths]


def assert_answers_as_alone(engine, folder, lengths, new_tokens, **settings):
    """Check the answers to a batch of prompts, and their log-probabilities, against a whole pass for each token."""
    params = SamplingParams(
        max_new_tokens=new_tokens, do_sample=False, stop_token_ids=(0,), log_probs=True, other_settings=settings
    )
    completions = LocalSampler(engine).generate([Request(length, tokens(length), params, 0) for length in lengths])
    model = reference.load(folder)
    for completion in completions:
        ids = tokens(completion.key)
        assert len(completion.token_ids) == new_tokens or completion.has_stop_token
        for token, log_prob in zip(completion.token_ids, completion.log_probs, strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)
            assert token == expected.argmax()
            assert log_prob == pytest.approx(float(expected.max()), abs=1e-4)
            ids.append(token)


@pytest.mark.parametrize("family", BY_LENGTH)
def test_each_sequence_of_a_pass_has_the_frequencies_of_its_own_length(family):
    folder = save_by_length(family)
    engine = engine_of(folder)
    assert engine.network.route is Route.PACKED
    for lengths in ([6, 40, SWITCH, SWITCH + 1, 30], [SWITCH + 1], [SWITCH]):
        expected = plain_losses(folder, lengths)
        for route in Route:
            assert losses(engine, lengths, route) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"packing": False, "activation_checkpointing": True}], ids=str)
@pytest.mark.slow
def test_a_step_with_longrope_equals_the_plain_loop(options):
    folder = save_by_length("phi3")
    rows = [*tiny.rows(5, longest=3), {"prompt": "the red dog ran" + " the cat" * 15, "completion": " sat"}]
    model = reference.load(folder)
    start = reference.trained(model)
    reference.train(model, tiny.tokenizer(), rows, len(rows), [torch.optim.SGD(model.parameters(), 1.0)])

    optim = {"name": "sgd", "lr": 1.0, "schedule": "constant"}
    module = CausalLM(folder, optim=optim, tokenizer=tiny.tokenizer(), **options)
    tiny.trainer().fit(module, FineTuneData(rows))
    assert tiny.update_error(start, tiny.weights(module), reference.trained(model)) < 1e-4


def test_a_prefix_that_longrope_computes_twice_counts_twice_towards_a_pass():
    engine = engine_of(save_by_length("phi3"))
    engine.memory_plan = None
    assert len(engine.passes(batch_of([SWITCH, engine.pass_tokens - SWITCH]))) == 1
    assert len(engine.passes(batch_of([SWITCH, engine.pass_tokens - SWITCH + 1]))) == 2


@pytest.mark.parametrize(
    ("packing", "settings"),
    [("auto", {}), ("auto", {"max_time": 1000.0}), (False, {})],
    ids=["continuous", "static", "transformers"],
)
def test_an_answer_takes_the_long_frequencies_once_it_is_long_itself(packing, settings):
    folder = save_by_length("phi3")
    lengths = [3, 11, 12, 14, SWITCH, SWITCH + 1, 40]
    assert_answers_as_alone(engine_of(folder, packing), folder, lengths, new_tokens=6, **settings)


def test_padding_moves_no_position_of_a_model_that_takes_no_position_ids():
    sizes = {
        "d_model": 32,
        "decoder_layers": 1,
        "encoder_layers": 1,
        "decoder_attention_heads": 4,
        "decoder_ffn_dim": 8,
    }
    config = transformers.BartConfig(vocab_size=len(tiny.tokenizer()), init_std=0.1, forced_eos_token_id=None, **sizes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    assert_answers_as_alone(engine_of("base"), "base", [3, 9], new_tokens=2)


def test_a_blank_is_filled_as_in_its_own_sequence():
    sampler = LocalSampler(engine_of(save_by_length("phi3")))
    params = SamplingParams(do_sample=False, log_probs=True)
    requests = [Request(blank, tokens(40), params, 0, blanks=Blanks([blank], range(20, 30))) for blank in (8, 35)]
    [alone] = sampler.generate(requests[:1])
    beside, _ = sampler.generate(requests)
    assert beside.log_probs == pytest.approx(alone.log_probs, abs=1e-5)


def with_early_changes(family):
    """Return the changes that make a family's rotary embedding change at `SWITCH`, if it changes at all."""
    if family == "phi3":
        return PHI3
    parameters = getattr(architectures.config(family), "rope_parameters", None) or {}
    if "original_max_position_embeddings" not in parameters:
        return {}
    return {"rope_parameters": {**parameters, "original_max_position_embeddings": SWITCH}}


@pytest.mark.slow
@pytest.mark.parametrize("family", architectures.ALL)
def test_a_short_row_has_the_same_loss_and_answer_beside_a_long_one(family):
    folder = architectures.save(family, "base", **with_early_changes(family))
    engine = engine_of(folder)
    lengths = [3, 70]  # below and above the windows, the chunks of attention and of recurrent layers, and `SWITCH`
    assert losses(engine, lengths) == pytest.approx(plain_losses(folder, lengths), abs=1e-4)
    assert_answers_as_alone(engine, folder, lengths, new_tokens=2)
