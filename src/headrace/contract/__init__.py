"""The plain data and protocols through which the other packages meet."""
