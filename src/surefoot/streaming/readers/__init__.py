"""Reading traces and videos, in whatever form their content shows them to have."""
