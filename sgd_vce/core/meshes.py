"""What to do where a traced call cannot follow the axes of the caller's mesh."""

from collections.abc import Iterator
from contextlib import contextmanager

# JAX does not give a loop's constant start the sharding of its later values. By its complaint:
_MESH_REMEDIES = {
    "is not found in mesh": "wrap the vmap in jax.sharding.auto_axes",
    "same sharding": "wrap the vmap in jax.sharding.auto_axes",
    "manual ax": "give shard_map check_vma=False",
}


@contextmanager
def naming_mesh_remedies() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Some of these errors are of a private class.
        for complaint, remedy in _MESH_REMEDIES.items():
            if complaint in str(error):
                raise ValueError(f"this call cannot follow a mesh's axes; {remedy}") from error
        raise
