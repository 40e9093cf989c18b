"""Print the visible GPUs as JSON. A script, so that CUDA starts in a process that then exits.

The driver itself is asked, so CUDA_VISIBLE_DEVICES means here just what it means to the tests.
"""

import ctypes
import json
import sys
import uuid


def probe(library: str) -> dict[str, object]:
    driver = ctypes.CDLL(library)

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            name = ctypes.c_char_p()
            driver.cuGetErrorName(status, ctypes.byref(name))
            raise OSError(f"{function} gave {(name.value or b'error').decode()} ({status})")

    version, count, device = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    call("cuInit", 0)
    call("cuDriverGetVersion", ctypes.byref(version))
    call("cuDeviceGetCount", ctypes.byref(count))
    # Only the second version tells the slices of a MIG device apart.
    get_uuid = "cuDeviceGetUuid_v2" if hasattr(driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    gpus = []
    for index in range(count.value):
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        call("cuDeviceGet", ctypes.byref(device), index)
        call("cuDeviceGetName", name, len(name), device)
        call(get_uuid, identity, device)
        gpus.append([f"GPU-{uuid.UUID(bytes=identity.raw)}", name.value.decode(errors="replace")])
    return {"gpus": gpus, "cuda": f"{version.value // 1000}.{version.value % 1000 // 10}"}


if __name__ == "__main__":
    try:
        print(json.dumps(probe(sys.argv[1])))
    except OSError as error:
        print(json.dumps({"problem": str(error)}))
