"""CSV and Excel tables of exams."""
