import os
import shutil

import pytest

from tests.extras.tracking.wandb_server import serving

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}  # The clients read them on import.


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    """No client finds the user's settings or key, or reaches beyond loopback."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")) and not name.endswith(("TELEMETRY", "REPORTING")):
            monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB__TRANSACTION_LOG_FLUSH_INTERVAL", "0.1")
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "0.1")
    monkeypatch.chdir(tmp_path)
    with serving() as found:
        monkeypatch.setenv("WANDB_BASE_URL", found.url)
        yield found


@pytest.fixture
def server(apart, monkeypatch):
    """W&B is online, with a server on loopback."""
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    return apart


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    import mlflow

    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    mlflow.MlflowClient(f"sqlite:///{file}")
    return file


@pytest.fixture
def store(empty_store, tmp_path, monkeypatch):
    """The URI of MLflow's store. Making one takes seconds, so it is a copy."""
    uri = f"sqlite:///{shutil.copy(empty_store, tmp_path / 'store.db')}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return uri
