"""What runs beside the user's code, once the check has passed."""
