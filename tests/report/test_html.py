"""--gpudet-html."""

from html.parser import HTMLParser

import numpy as np

from pytest_gpudet._libraries import registry
from pytest_gpudet._values.difference import differences
from pytest_gpudet._values.recorder import Recorder


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_has_everything_and_users_text_stays_text(project):
    project.write("""
        import numpy as np, pytest
        @pytest.mark.parametrize("name", ["<img src=x onerror=alert(1)>", "</script>&amp;"])
        def test_varies(gpudet, name):
            gpudet.record(name + "\\udc80", np.random.default_rng().random((3, 4)))
        def test_empty(): pass
        def test_raises(): raise ValueError("<blink>")
    """)
    flags = "--gpudet-repeat=2", "--gpudet-rerun=4", "--gpudet-html=out/page.html"
    result = project.run(*flags, report=False).expect(1)
    page = Page(project.read("out/page.html"))
    command = result.output.partition("Reproduce: ")[2].partition("\n")[0]
    for text in (
        *("3 failures in 2 groups", "test_varies[</script>&amp;]", "ValueError: <blink>", command),
        *("Where <img src=x onerror=alert(1)>\\udc80 [3, 4] differs", "reruns at this seed failed"),
        *("test_it.py::test_empty", "base seed1207", "numpy"),
    ):
        assert text in page.text
    assert page.tags.count("script") == 1
    assert not {"img", "blink", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes


def test_a_suite_that_asks_nothing_of_us_has_a_page_too(project):
    project.write("def test_it(): pass")
    project.run("--gpudet-html=page.html", report=False).expect(0)
    assert "No failures1 passed" in Page(project.read("page.html")).text


def cells(changed):
    a, b = Recorder(), Recorder()
    a.add("x", np.zeros(changed.shape), registry.loaded())
    b.add("x", changed.astype(float), registry.loaded())
    return next(differences(a.values, b.values)).cells


def test_the_picture_shows_where_the_array_differs():
    assert cells(np.eye(2)) == ("40", "04")
    assert cells(np.arange(1000) >= 990) == ("0" * 47 + "2",)
    large = np.zeros((4, 101, 997))
    large[0, 0, 0] = large[3] = 1
    assert cells(large) == ("1" + "0" * 47, *["0" * 48] * 11, *["4" * 48] * 4)
