"""How each estimator starts and tunes its loss, and the procedure that they share."""
