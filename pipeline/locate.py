"""Opens a store by path, name, URL or fingerprint."""

from pathlib import Path

from pipeline.remote import is_url
from pipeline.remote.cache import CachedStore
from pipeline.store import Store
from pipeline.store.manifest import MANIFEST_FILE, Manifest
from pipeline.utils.errors import FewshardError

STORES_DIRECTORY = Path("stores")


def list_local_stores() -> list[Path]:
    """Return the sorted paths of the stores under stores/."""
    return sorted(path.parent for path in STORES_DIRECTORY.glob(f"[!.]*/{MANIFEST_FILE}"))


def open_store(store: str | Path | Store | None = None) -> Store:
    """Open a store, or a directory of episode shards.

    `store` is a path, a URL, or a name under stores/. By default it is the only store there.
    """
    if isinstance(store, Store):
        return store
    if store is None:
        return Store(_find_default_store())
    if is_url(store):
        return CachedStore(str(store))
    named_path = STORES_DIRECTORY / store
    is_name = not Path(store, MANIFEST_FILE).exists() and named_path.is_dir()
    return Store(named_path if is_name else store)


def open_full_store(store: str | Path | Store | None = None) -> Store:
    """Open `store` as `open_store` does, but reject episode shards."""
    store = open_store(store)
    if store.is_episode_shards:
        raise FewshardError(f"{store.location} contains episode shards, not a full store. Give it to --frozen.")
    return store


def _find_default_store() -> Path:
    """Return the path of the only store under stores/."""
    paths = list_local_stores()
    if not paths:
        raise FewshardError(
            f"There is no store under {STORES_DIRECTORY}/. Run `fewshard prepare` first, or pass --store."
        )
    if len(paths) > 1:
        raise FewshardError(f"There are several stores. Choose one with --store: {', '.join(map(str, paths))}.")
    return paths[0]


def find_store_by_fingerprint(fingerprint: str, description: str, last_location: str | None) -> Store:
    """Open the store with `fingerprint`, at `last_location` or under stores/. `description` names it in the error."""
    first_error = ""
    for location in _list_search_locations(last_location):
        try:
            manifest = open_store(location).manifest if is_url(location) else Manifest.read(Path(location))
        except FewshardError as error:
            first_error = first_error or f" {error.message}"
        else:
            if manifest.fingerprint == fingerprint and not manifest.episodes:
                return open_full_store(location)
    searched = f"at {last_location}, nor under stores/" if last_location else "under stores/"
    raise FewshardError(f"{description} ({fingerprint[:12]}) is not {searched}. Specify it with --store.{first_error}")


def _list_search_locations(last_location: str | None) -> list[str | Path]:
    """Return the local stores, after `last_location` if that is a directory, or before it if that is a URL."""
    locations: list[str | Path] = [*list_local_stores()]
    if last_location and is_url(last_location):
        locations.append(last_location)
    elif last_location and Path(last_location).is_dir():
        locations.insert(0, last_location)
    return locations
