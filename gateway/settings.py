"""Settings. A command or the Python API reads the environment once, and passes one `Settings` down."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr, ValidationError

from ml.errors import IsopterError

S = TypeVar("S", bound="Section")


def environment() -> dict[str, str]:
    """The ISOPTER_* variables, named as fields are: ISOPTER_DATA_DIR is `data_dir`."""
    variables = {name.lower(): value for name, value in os.environ.items() if value}
    return {name.removeprefix("isopter_"): v for name, v in variables.items() if name.startswith("isopter_")}


class Section(BaseModel):
    """A group of settings. A part of the gateway with settings of its own keeps them beside its code."""

    model_config = ConfigDict(frozen=True, validate_default=True)

    def __init__(self, /, **given: Any) -> None:
        """Takes its own fields from `given`. An empty value is unset, and a table may be JSON text."""
        values = {}
        for name, field in type(self).model_fields.items():
            value = given.get(name)
            if value and isinstance(value, str) and get_origin(field.annotation) in (dict, Mapping):
                try:
                    value = json.loads(value)
                except ValueError:
                    cause = f"A list or table in a setting must be JSON: ISOPTER_{name.upper()} is not."
                    raise IsopterError(cause) from None
            if value not in (None, ""):
                values[name] = value
        try:
            super().__init__(**values)
        except ValidationError as error:
            # Named as the user set them, and without the values, which may be secrets.
            faults = [
                f"ISOPTER_{str(fault['loc'][0]).upper()}: {fault['msg']}" if fault["loc"] else fault["msg"]
                for fault in error.errors()
            ]
            raise IsopterError("; ".join(faults)) from None


class Settings(Section):
    """Every setting. Its fields are those that several parts share, and `section` gives the others."""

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

    _given: dict[str, Any] = PrivateAttr()
    _sections: dict[type[Section], Any] = PrivateAttr(default_factory=dict)

    def __init__(self, /, **given: Any) -> None:
        super().__init__(**given)
        self._given = given

    @property
    def given(self) -> Mapping[str, Any]:
        """What this was built from, with its secrets and any misspelt names."""
        return self._given

    def section(self, kind: type[S]) -> S:
        """Checked when it is first asked for, so that no command fails on a setting that it does not use."""
        if kind not in self._sections:
            self._sections[kind] = kind(**self._given)
        section: S = self._sections[kind]
        return section

    def private_dir(self) -> Path:
        """The data folder, made if need be, and closed to other users."""
        self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.data_dir.chmod(0o700)
        return self.data_dir
