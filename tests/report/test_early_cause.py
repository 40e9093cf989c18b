"""The cause is printed as soon as it is known."""


def test_the_cause_comes_before_the_reproduce_command_is_tried(project):
    project.write("import os\ndef test_it(): return os.urandom(8)")
    output = project.run("--gpudet-repeat=2", "--gpudet-diagnose").expect(1, "Verified").output
    early = "gpudet: test_it: unseeded-entropy, from test_it.py:2. Trying the reproduce command."
    assert early in output.partition("FAILURES")[0]
