"""Running work in other processes and on other machines."""
