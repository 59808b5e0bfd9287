"""`tbe.common`. Nothing here imports Apache TVM until it is handed a tensor or asked for a variable."""
