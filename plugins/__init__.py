"""The built-in methods, one module and one entry point each."""
