import os
from pathlib import Path

import pytest
import torch

collect_ignore_glob = [] if torch.accelerator.is_available() else ["test_on_*.py"]


@pytest.fixture(scope="session")
def with_second_device(tmp_path_factory):
    """An environment in which every Python process has the second device."""
    if not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch cannot take a device that is written in Python")
    folder = tmp_path_factory.mktemp("startup")
    (folder / "sitecustomize.py").write_text("import tests.second_device\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}
