"""Settings that more than one part of the gateway reads. Each is also an ISOPTER_* variable."""

from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from ml.errors import IsopterError


class Section(BaseSettings):
    """A group of settings. A part of the gateway with settings of its own keeps them beside its code."""

    model_config = SettingsConfigDict(env_prefix="ISOPTER_", env_ignore_empty=True, frozen=True)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            # Named as the user set them, and without the values, which may be secrets.
            faults = [
                f"ISOPTER_{str(fault['loc'][0]).upper()}: {fault['msg']}" if fault["loc"] else fault["msg"]
                for fault in error.errors()
            ]
            raise IsopterError("; ".join(faults)) from None
        except SettingsError as error:
            raise IsopterError(f"A list or table in a setting must be JSON: {error}") from None


class Settings(Section):
    data_dir: Path = Path("isopter-data")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    admin_token: SecretStr | None = None

    host: str = "127.0.0.1"
    mllp_port: int = Field(default=2575, ge=0, le=65535)
    http_port: int = Field(default=8080, ge=0, le=65535)
    dicom_port: int | None = Field(default=None, ge=0, le=65535)

    mappings_dir: Path | None = None
    # For times sent without an offset. With none, such an exam keeps its date and loses its time of day.
    timezone: ZoneInfo | None = None
    # Assigning authority -> its FHIR identifier system, so that a patient is the same by every route.
    authorities: dict[str, str] = {}
    # Whose patient numbers are in tables and DICOM files that name no authority.
    default_authority: str = "LOCAL"

    # A 20 MB PDF is 27 MB in base64.
    max_message_bytes: int = Field(default=48 * 2**20, gt=0)
    max_connections: int = Field(default=256, gt=0)
    idle_seconds: float = Field(default=24 * 3600, gt=0)

    def private_dir(self) -> Path:
        """The data folder, made if need be, and closed to other users."""
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.data_dir.chmod(0o700)
        return self.data_dir
