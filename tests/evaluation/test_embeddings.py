"""The embedding buffer, when it exceeds the memory limit."""

import os
from pathlib import Path

import torch

import fewshard
from fsl_train.evaluation import embeddings


def test_file_backed_buffer_gives_same_result_and_leaves_no_file(store, monkeypatch):
    checkpoint = fewshard.train(store, method="dn4", steps=1).checkpoint
    expected = fewshard.evaluate(checkpoint, episodes=20)
    monkeypatch.setattr(embeddings, "MAX_IN_MEMORY_BYTES", 0)
    assert fewshard.evaluate(checkpoint, episodes=20).accuracies == expected.accuracies
    assert os.listdir("cache") == []


def test_buffer_over_memory_limit_is_mapped_from_cache_directory(monkeypatch):
    monkeypatch.setattr(embeddings, "MAX_IN_MEMORY_BYTES", 0)
    buffer = embeddings.allocate_embedding_buffer(1000, torch.zeros(2, 3, 4, dtype=torch.bfloat16))
    mappings = Path("/proc/self/maps").read_text().splitlines()
    [mapping] = [line for line in mappings if line.startswith(f"{buffer.data_ptr():x}-")]
    assert buffer.shape == (1000, 3, 4)
    assert "/cache/" in mapping
