"""Nightly plans on Ray. Only `connection` and `scheduler` import it, and only once a plan has been checked."""
