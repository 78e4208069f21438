"""Many runs from one TOML file: `plan` expands it, `workers` trains, `cost` estimates the time."""
