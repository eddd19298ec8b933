"""The console: pages rendered on the server, for clinicians and interface engineers."""
