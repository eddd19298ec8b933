"""The central field: what a 10-2 would show today, and whether to order one."""
