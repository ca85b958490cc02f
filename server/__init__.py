"""The HTTP APIs. Start at `app` for the routes, and at `gateway` for a request's life.

Each API's folder translates a body to the service's request, and encodes the service's events.
"""
