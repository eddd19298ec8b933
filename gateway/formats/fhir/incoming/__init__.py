"""Reading FHIR that comes in, whether it is posted, polled or in a file."""
