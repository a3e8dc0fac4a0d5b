"""Fixtures for the tests of reading data."""

import datasets
import pytest


@pytest.fixture
def offline_datasets(monkeypatch, tmp_path):
    """Keep `datasets` off the network, where it would count each load, and out of the user's cache."""
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets_cache")
