"""Lists the packages and compiles the native code. The rest is in pyproject.toml."""

import os
import runpy

from setuptools import find_packages, setup

WARNINGS = ["-Wall", "-Wextra", *(["-Werror"] if os.environ.get("ORT_WERROR") else [])]
COMMON_FLAGS = [
    "-std=gnu11",
    "-fvisibility=hidden",
    f"-ffile-prefix-map={os.getcwd()}=.",
    *WARNINGS,
]

extensions = []
for recipe in ("ort_bridge/native/recipe.py", "plugins/cpu/recipe.py"):
    if os.path.exists(recipe):
        extensions += runpy.run_path(recipe)["extensions"](COMMON_FLAGS)

setup(
    packages=find_packages(include=["ort_bridge*", "ort_core*"])
    + find_packages("plugins/cpu", include=["ort_provider_cpu*"]),
    package_dir={
        "ort_bridge": "ort_bridge",
        "ort_core": "ort_core",
        "ort_provider_cpu": "plugins/cpu/ort_provider_cpu",
    },
    package_data={"": ["py.typed", "*.pyi", "*.toml", "*.lock", "include/*.h"]},
    include_package_data=False,
    ext_modules=extensions,
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
