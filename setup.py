"""setup.cfg holds the metadata. This adds the one requirement that needs the checkout's path."""

import platform
from pathlib import Path

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

requirements = read_configuration("setup.cfg")["options"]["install_requires"]
if platform.machine() != "x86_64":
    requirements.append(f"hip-python-fork @ {Path('stand_in').resolve().as_uri()}")
setup(install_requires=requirements)
