"""`report`: the HTML page."""

import base64
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest

import fewshard
from tests.helpers.runs import assert_same_run


class ParsedPage(HTMLParser):
    """The tags, URLs and text nodes of `html`."""

    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_report_is_self_contained_escapes_names_and_reproduces_run(injection_store, injection_names, cli):
    protonet_run = fewshard.train(method="protonet", steps=3, seed=5, shot=1, out="my $run").run
    proxynet_run = fewshard.train(method="proxynet", steps=2, shot=2).run
    assert cli("report", protonet_run, proxynet_run, "--episodes", 30)[0] == 0
    page = ParsedPage(Path("report.html").read_text())
    assert "script" not in page.tags
    assert set(injection_names) <= set(page.texts)
    assert injection_store.fingerprint in page.texts
    assert all(base64.b64decode(url.removeprefix("data:image/png;base64,"))[1:4] == b"PNG" for url in page.urls)
    expected = fewshard.evaluate(protonet_run, episodes=30)
    assert f"{expected.accuracy:.2f} ± {expected.ci95:.2f}" in page.texts
    assert "figcaption" in page.tags

    command = next(text for text in page.texts if text.startswith("fewshard train")).splitlines()[0]
    Path("recipe.toml").write_text(next(text for text in page.texts if "[[stages]]" in text))
    assert cli(*shlex.split(command)[1:], "--out", "reproduced")[0] == 0
    assert_same_run("reproduced", protonet_run)


@pytest.mark.parametrize(("method", "settings"), [("protonet", {}), ("proxynet", {"options.representative": "mean"})])
def test_report_omits_support_weights_if_method_has_none(store, method, settings):
    run = fewshard.train(store, method=method, steps=1, shot=2, settings=settings).run
    assert "figcaption" not in ParsedPage(fewshard.report(run, episodes=2).read_text()).tags
