"""The built-in tasks, one module and one entry point each."""
