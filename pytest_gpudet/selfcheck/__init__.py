"""Checks that gpuops gives the reference bits on this machine.

pytest --pyargs pytest_gpudet.selfcheck --gpudet-repeat=10
"""
