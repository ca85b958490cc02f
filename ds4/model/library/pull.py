"""Downloads a model, or updates one that is there."""

from ds4.errors import ModelError
from ds4.model.library.catalogue import Catalogue
from ds4.model.library.inspection import inspect_entry
from ds4.model.library.local_model import LocalModel
from ds4.model.library.places import Entry
from ds4.model.source import hub
from ds4.model.source.download import Progress


def pull(name: str, progress: Progress, catalogue: Catalogue | None = None) -> LocalModel:
    """Gets the hub's present copy of OWNER/MODEL[@REVISION]. `name` is never read as a path.

    A short name updates a model that is in the hub cache. If this fails, or `progress` raises a
    Ds4Error to cancel it, any earlier copy stays in use and the next call resumes.
    """
    result = inspect_entry(pull_entry(name, progress, catalogue or Catalogue()))
    if isinstance(result, str):
        raise ModelError(result)
    return result


def pull_entry(name: str, progress: Progress, catalogue: Catalogue) -> Entry:
    """As `pull`, but the result may also be a draft head."""
    repository, at, revision = catalogue.expand(name).partition("@")
    entry = catalogue.entry(repository)
    if entry and entry.origin == "ds4":
        raise ModelError(f"{entry.name} is a quantized copy; pull its original with --bits")
    if entry and (entry.origin == "hub" or "/" in entry.name):
        repository = entry.name.partition("@")[0]
    try:
        name = hub.hub_name(repository + at + revision)
        return Entry(name, hub.update(name, progress), "hub")
    except hub.UnknownModelError as error:
        raise ModelError(f"{error}{catalogue.suggestion(name)}") from error
