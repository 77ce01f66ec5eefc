"""This package designs an activation by integrating a derivative that the user gives."""
