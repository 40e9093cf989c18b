"""The functions of safetensors that save arrays. It has a module for each kind of array."""

from collections.abc import Iterable

from pytest_gpudet._libraries.adapter import Library
from pytest_gpudet._libraries.training import Saver


class Safetensors(Library):
    needs = ("save", "save_file")

    def savers(self) -> Iterable[Saver]:
        contents = ("tensors", "tensor_dict")  # each module has one of these
        yield Saver(self.module.save_file, "filename", contents)
        yield Saver(self.module.save, None, contents)
