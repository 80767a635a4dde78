"""HDF5 files of any layout."""

from pathlib import Path
from typing import Any

from lumen_id._errors import LumenError
from lumen_id.datasets._limits import check_size
from lumen_id.datasets._logs._formats._groups import Array, Group, from_groups
from lumen_id.datasets._logs._formats._netcdf import physical_values
from lumen_id.datasets._recording import Recording
from lumen_id.datasets._settings import Settings
from lumen_id.datasets._storage._hdf5 import open_hdf5


def own_datasets(file: Any, notes: list[str]) -> dict[str, Any]:
    """The datasets by path, within the size limit. What points elsewhere is not followed, and is listed."""
    import h5py

    names: list[str] = []
    file.visit(names.append)
    nodes = {name: file[name] for name in names}
    for group in (file, *(node for node in nodes.values() if isinstance(node, h5py.Group))):
        links = [name for name in group if not isinstance(group.get(name, getlink=True), h5py.HardLink)]
        notes += [f"left out '{name}', which is a link" for name in links]
    datasets = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
    for name in [name for name, dataset in datasets.items() if dataset.is_virtual or dataset.external]:
        notes.append(f"left out '{name}', whose values are in another file")
        del datasets[name]
    check_size(
        sum(max(found.size or 0, (found.size or 0) * found.dtype.itemsize / 8) for found in datasets.values())
    )
    return datasets


def read_hdf5(path: Path, settings: Settings) -> Recording:
    import h5py

    notes: list[str] = []
    with open_hdf5(path) as file:
        groups: dict[tuple[str, ...], Group] = {(): Group((), [], dict(file.attrs))}
        for name, dataset in own_datasets(file, notes).items():
            *folders, leaf = name.split("/")
            group = groups.setdefault(tuple(folders), Group(tuple(folders), [], dict(dataset.parent.attrs)))
            if "pandas_type" in group.attributes:
                raise LumenError(
                    "It is a store of pandas. Pass pandas.read_hdf(path) to read(), or save Parquet."
                )
            if not dataset.size or h5py.check_ref_dtype(dataset.dtype):
                notes.append(f"left out '{name}', which is not a plain array")
            elif dataset.size == 1:
                group.add_scalar(leaf, dataset[...], dataset.attrs)
            else:
                attributes = dict(dataset.attrs)
                # Samples that were never written hold the fill value. HDF5's own, 0, is also a reading.
                unwritten = dataset.fillvalue if dataset.dtype.kind in "fiu" and dataset.fillvalue else None
                values = physical_values(leaf, dataset[...], attributes, unwritten, notes)
                group.arrays.append(Array(leaf, values, attributes))
    return from_groups(list(groups.values()), notes)
