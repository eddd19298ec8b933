"""The sockets that exams arrive on, and the polling of a FHIR server."""
