"""CSV and Excel tables of exams."""

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
