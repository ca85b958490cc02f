"""A request's settings: `checks` refuses bad ones, and `defaults` fills in the missing ones."""
