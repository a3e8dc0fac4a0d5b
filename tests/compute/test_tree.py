import numpy as np
import pytest

from lit_ft.compute.tree import build_tree


@pytest.mark.parametrize("seed", range(30))
def test_each_prefix_is_one_token_that_sees_exactly_its_own_past(seed):
    rng = np.random.default_rng(seed)
    keys, lengths = rng.integers(0, 2, (7, 9, 1 + seed % 2)), rng.integers(0, 10, 7)
    lengths[0] = 9
    tree = build_tree(keys, lengths, multiple := 1 + seed % 3)
    prefixes = {keys[e, : n + 1].tobytes() for e in range(7) for n in range(lengths[e])}
    assert len(tree) == len(prefixes) + -len(prefixes) % multiple
    spans = list(tree.spans(4))
    assert [token for start, stop in spans for token in range(start, stop)] == list(range(len(tree)))
    for example in range(7):
        path = tree.index[example, : lengths[example]]
        assert (keys.reshape(63, -1)[tree.source[path]] == keys[example, : lengths[example]]).all()
        for depth, token in enumerate(path):
            offered = tree.keys_seen_by(*next(span for span in spans if span[0] <= token < span[1]))
            assert [key for key in offered if key <= token < tree.subtree_end[key]] == path[: depth + 1].tolist()
            assert tree.depth[token] == depth
