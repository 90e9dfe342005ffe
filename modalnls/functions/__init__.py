"""What g is: built-in mean functions, user callables and parsed expressions."""
