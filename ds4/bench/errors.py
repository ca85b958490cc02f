from ds4.errors import Ds4Error


class BenchError(Ds4Error):
    """The benchmark cannot run as asked."""
