"""Designs an activation by integrating a slope that the user gives."""
