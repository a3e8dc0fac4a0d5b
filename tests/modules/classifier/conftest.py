"""The tiny models that the tests of classifiers share."""

import functools

import pytest

from tests import tiny_classifier


@pytest.fixture(scope="session")
def base(saved, tmp_path_factory):
    """Return a function from a family's name to the folder of a causal model or an encoder, without a score head."""

    @functools.cache
    def folder(family):
        if family in tiny_classifier.ENCODERS:
            return tiny_classifier.save_encoder(family, tmp_path_factory.mktemp(family))
        return saved(family)

    return folder


@pytest.fixture(scope="session")
def with_head(base, tmp_path_factory):
    """Return a function from a family and a problem to the folder of a stock classifier."""

    @functools.cache
    def folder(family="llama", problem="single_label_classification"):
        return tiny_classifier.save_with_head(base(family), tmp_path_factory.mktemp(family), problem)

    return folder
