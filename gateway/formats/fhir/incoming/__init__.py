"""FHIR coming in: reading it, taking it over HTTP, and following the hospital's server."""
