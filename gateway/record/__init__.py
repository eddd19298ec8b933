"""The patient record: immutable facts, and the chart that they fold into. It is pure: no I/O."""
