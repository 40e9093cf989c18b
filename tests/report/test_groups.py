"""The closing summary's groups, where no culprit tells failures apart."""


def test_plain_failures_are_grouped_by_the_line_that_raised(project):
    project.write("""
        import pytest
        @pytest.mark.parametrize("key", "ab")
        def test_lookup(key): {}[key]
        def test_division(): 1 / 0
    """)
    project.run("--gpudet-rerun=4").expect(
        1,
        "3 failures in 2 groups",
        "2 tests: always-fails, raised at test_it.py:3",
        "1 test: always-fails, raised at test_it.py:4",
    )
