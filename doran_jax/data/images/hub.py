"""Images in a dataset on the hub, or in Parquet files laid out as the hub's are."""

from doran_jax.config import DataConfig
from doran_jax.data import hub_datasets, splits
from doran_jax.data.images.image_set import LABEL_COLUMNS, ImageSet, find_column, in_order
from doran_jax.errors import require


def split_names(source: str) -> list[str]:
    return [] if hub_datasets.chosen_split(source) else list(hub_datasets.split_files(source))


def open_split(source: str, role: str, config: DataConfig) -> ImageSet:
    import datasets  # Slow to import.

    names = list(hub_datasets.split_files(source))
    split = names[0] if len(names) == 1 else splits.find_split(role, names)
    require(split, f"{source} has no {role} split, only {', '.join(names)}.")
    rows = hub_datasets.load_split(source, str(split))
    image = find_column(source, "image", ("image", "img"), rows.column_names, config)
    label = find_column(source, "label", LABEL_COLUMNS, rows.column_names, config)
    feature, values = rows.features[label], rows.data[label].to_pylist()
    if isinstance(feature, datasets.ClassLabel):
        values = list(map(dict(enumerate(feature.names)).get, values))
    require(all(isinstance(value, str | int) for value in values), f"{source}: its {split} split has unlabelled rows.")
    labels = list(map(str, values))
    cells, is_folder_of_images = rows.data[image], rows.info.builder_name == "imagefolder"

    def read(index: int) -> bytes:
        cell = cells[index].as_py()
        contents = cell.get("bytes") if isinstance(cell, dict) else cell
        if isinstance(contents, bytes):
            return contents
        # A path that a table merely names could be anyone's file or address.
        require(is_folder_of_images, f"{source} {split} row {index} holds no image's bytes.")
        with datasets.utils.file_utils.xopen(cell["path"], "rb") as file:
            return file.read()

    places = [f"{source} {split} row {index}" for index in range(len(labels))]
    unused = [column for column in rows.column_names if column not in (image, label)]
    return ImageSet(places, labels, getattr(feature, "names", None) or in_order(set(labels)), read, unused)
