"""Reading, storing and serving exams and results."""
