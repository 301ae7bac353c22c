"""Resolves the shared libraries of ONNX Runtime's CUDA provider with the dynamic loader. It needs no GPU."""

import os
import re
import subprocess
from pathlib import Path


def find_unresolved_libraries(site_packages):
    """Return the provider's direct and indirect dependencies that `site_packages` lacks, apart from the C runtime.

    A library from a system-wide CUDA installation counts as unresolved, since users need not have one.
    """
    provider = site_packages / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    cudnn = site_packages / "nvidia/cudnn/lib/libcudnn.so.9"  # The provider opens it at run time.
    search_path = os.pathsep.join(map(str, site_packages.glob("nvidia/*/lib")))
    environment = os.environ | {"LD_LIBRARY_PATH": search_path, "LC_ALL": "C"}
    output = subprocess.check_output(["ldd", provider, cudnn], env=environment, text=True)
    return {
        name
        for name, location in re.findall(r"(\S+) => (\S+)", output)
        if not Path(location).is_relative_to(site_packages)
        and not re.match(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so", name)
    }
