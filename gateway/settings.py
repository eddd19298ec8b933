"""Settings that more than one part of the gateway reads. Each is also an ISOPTER_* variable."""

from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class Section(BaseSettings):
    """A group of settings. A part of the gateway with settings of its own keeps them beside its code."""

    model_config = SettingsConfigDict(env_prefix="ISOPTER_", env_ignore_empty=True, frozen=True)


class Settings(Section):
    data_dir: Path = Path("isopter-data")
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    admin_token: SecretStr | None = None

    host: str = "127.0.0.1"
    mllp_port: int = Field(2575, ge=0, le=65535)
    http_port: int = Field(8080, ge=0, le=65535)
    dicom_port: int | None = Field(None, ge=0, le=65535)

    mappings_dir: Path | None = None
    # For times sent without an offset. With none, such an exam keeps its date and loses its time of day.
    timezone: ZoneInfo | None = None
    # Assigning authority -> its FHIR identifier system, so that a patient is the same by every route.
    authorities: dict[str, str] = {}
    # Whose patient numbers are in tables and DICOM files that name no authority.
    default_authority: str = "LOCAL"

    # A 20 MB PDF is 27 MB in base64.
    max_message_bytes: int = Field(48 * 2**20, gt=0)
    max_connections: int = Field(256, gt=0)
    idle_seconds: float = Field(24 * 3600, gt=0)

    def private_dir(self) -> Path:
        """The data folder, made if need be, and closed to other users."""
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.data_dir.chmod(0o700)
        return self.data_dir
