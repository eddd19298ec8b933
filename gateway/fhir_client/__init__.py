"""The HTTP client for the hospital's FHIR server, and its sign-in."""
