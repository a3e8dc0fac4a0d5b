"""Every pair of choices is in some run, and that run equals the simplest run of the same thing or is refused."""

from itertools import chain

import pytest

from tests.search import compare, draw
from tests.search.choices import EVERY_CHOICE, IN_CI, REFUSED

pytestmark = pytest.mark.usefixtures("no_plots")
TAKEN = draw.covering(IN_CI)
REFUSAL_WORDS = draw.with_a_refused_pair(IN_CI)


def test_every_pair_is_drawn_and_only_a_refused_pair_is_in_a_refused_run():
    names = list(chain(*EVERY_CHOICE))
    assert len(names) == len(set(names)) and set(chain(*IN_CI, *REFUSED)) <= set(names)

    refused = set(map(frozenset, REFUSED)) & draw.every_pair(IN_CI)
    assert set().union(*map(draw.pairs_in, TAKEN)) == draw.every_pair(IN_CI) - refused
    assert sorted(len(draw.pairs_in(combination) & refused) for combination in REFUSAL_WORDS) == [1] * len(refused)


@pytest.fixture(scope="module")
def verdict_of(tmp_path_factory, request):
    """Return a function that runs all the selected combinations at its first call, so that they share one launch."""
    tests = [test for test in request.session.items if "verdict_of" in getattr(test, "fixturenames", ())]
    selected = [test.callspec.params["combination"] for test in tests]
    verdicts = {}

    def look_up(combination):
        if not verdicts:
            verdicts.update(compare.verdicts(tmp_path_factory.mktemp("search"), selected))
        return verdicts[combination]

    return look_up


@pytest.mark.slow
@pytest.mark.xdist_group("search")
@pytest.mark.parametrize("combination", TAKEN, ids=str)
def test_a_combination_equals_its_simplest_run(combination, verdict_of):
    verdict = verdict_of(combination)
    assert verdict in (compare.EQUAL, compare.SENSITIVE), verdict


@pytest.mark.slow
@pytest.mark.xdist_group("search")
@pytest.mark.parametrize("combination", REFUSAL_WORDS, ids=str)
def test_a_pair_that_cannot_be_honoured_is_refused_before_training(combination, verdict_of):
    verdict = verdict_of(combination)
    assert verdict.startswith("refused") and REFUSAL_WORDS[combination] in verdict, verdict
