"""What a package needs for its C API, beside the fixed host code in `templates/include`."""
