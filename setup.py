from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["cige_fast*"]), "cige_fast.kernels"],
    package_dir={"cige_fast.kernels": "kernels"},
    package_data={"cige_fast": ["py.typed", "bundled/*.*", "bundled/*/*", "report/*.html"]},
    cmake_source_dir=".",
)
