"""Tests of plugin registration."""

import pytest

import fewshard


def test_register_method_rejects_built_in_name():
    class PluginMethod(fewshard.Method):
        pass

    with pytest.raises(fewshard.FewshardError, match="already registered"):
        fewshard.register_method("protonet")(PluginMethod)
