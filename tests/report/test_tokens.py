"""The page's picture of which tokens differ, module by module."""

import re

import pytest

from pytest_gpudet._comparing.parting import LayerRows, Parting
from pytest_gpudet._report.html import _parting
from tests.report.test_html import Page


def drawn(*layers):
    return _parting(Parting("differs", rows=tuple(LayerRows(*each) for each in layers)))


def strokes(markup, style):
    return re.findall(f'class="{style}" d="([^"]*)"', markup)


def test_each_token_is_drawn_in_its_place():
    markup = drawn(("embedding", (2, 4), "====.==="), ("attention", (2, 4), "====.=xx"))
    assert strokes(markup, "agrees") == ["M0 0.5h4M5 0.5h3", "M0 0.5h4M5 0.5h1"]
    assert strokes(markup, "differs") == ["M6 0.5h2"]
    assert "embedding7 agreeattention2 of 7 differ, first [1, 2]" in Page(markup).text


def test_one_token_among_thousands_shows_and_equal_modules_share_a_strip():
    states = "=" * 8191 + "x"
    markup = drawn(*((f"layers.{n}", (2, 4096), states) for n in range(100)))
    assert strokes(markup, "differs") == ["M383 0.5h1"]
    assert "layers.0 and 99 more1 of 8,192 differ, first [1, 4095]" in Page(markup).text


def test_a_hundred_different_layers_make_a_small_page():
    markup = drawn(
        *((f"layers.{n}", (8000,), ("x" * n + "=" * 100)[:100] * 80) for n in range(100))
    )
    assert markup.count("<svg") == 100
    assert markup.partition("Later modules")[0].count("<svg") < 30
    assert len(markup) < 200_000


def test_the_first_module_that_differs_is_never_folded():
    layers = [(f"layers.{n}", (n + 1,), "=" * n + "=x"[n >= 60]) for n in range(100)]
    shown = drawn(*layers).partition("</details>")[2].partition("<details")[0]
    assert "layers.5960 agreelayers.601 of 61 differ" in Page(shown).text


def test_the_names_of_modules_stay_text():
    name = '"><img src=x onerror=alert(1)>'
    page = Page(drawn((name, (1,), "x"), (name, (1,), "x")))
    assert name in page.text
    assert "img" not in page.tags


def test_modules_without_rows_are_left_out():
    assert "figure" not in Page(drawn(("idle_expert", (0,), ""))).tags
    assert "not compared" in Page(drawn(("padding", (2,), ".."))).text


def test_a_failed_comparison_draws_the_document_that_saw_another(project):
    pytest.importorskip("torch")
    project.write("""
        import torch
        from pytest_gpudet import assert_equivalent

        class RunningSum(torch.nn.Module):
            def forward(self, x): return x.cumsum(0)

        def test_packing(gpudet):
            net = torch.nn.Sequential(torch.nn.Linear(8, 8), RunningSum(), torch.nn.Linear(8, 8))
            x = torch.randn(10, 8)
            assert_equivalent(lambda: torch.cat([net(x[:6]), net(x[6:])]), lambda: net(x))
    """)
    project.run("--gpudet-html=page.html", report=False).expect(1)
    text = Page(project.read("page.html")).text
    assert "10 agree" in text
    assert "4 of 10 differ, first [6]" in text
