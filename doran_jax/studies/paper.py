"""The DoRAN paper's own figures, for reports to show beside measured ones. None of them was measured here."""
# ruff: noqa: E501

from typing import NamedTuple

from doran_jax.data.text.commonsense import TASKS

VTAB_GROUPS = {
    "Natural": ("cifar", "caltech101", "dtd", "oxford_flowers102", "oxford_iiit_pet", "svhn", "sun397"),
    "Specialized": ("patch_camelyon", "eurosat", "resisc45", "diabetic_retinopathy"),
    "Structured": (
        *("clevr_count", "clevr_dist", "dmlab", "kitti"),
        *("dsprites_loc", "dsprites_ori", "smallnorb_azi", "smallnorb_ele"),
    ),
}
VTAB = tuple(task for group in VTAB_GROUPS.values() for task in group)
FGVC = ("cub", "nabirds", "flowers", "dogs", "cars")
COMMONSENSE = tuple(TASKS.values())


class PaperTable(NamedTuple):
    setting: str
    tasks: tuple[str, ...]
    rows: dict[str, str]
    """For each method: its percentage of parameters or -, its accuracy on each task, and the printed average."""

    def share(self, method: str) -> str:
        return self.rows[method].split()[0]

    def scores(self, method: str) -> dict[str, float]:
        return dict(zip((*self.tasks, "Average"), map(float, self.rows[method].split()[1:]), strict=True))


TABLES = {
    "vtab": PaperTable(
        "Tables 1 and 4: ViT-B/16 at 224 px, 100 epochs, VTAB-1K's splits",
        VTAB,
        {
            "Full": "- 68.9 87.7 64.3 97.2 86.9 87.4 38.8 79.7 95.7 84.2 73.9 56.3 58.6 41.7 65.5 57.5 46.7 25.7 29.1 65.6",
            "LoRA": "0.39 67.1 91.4 69.4 98.2 90.4 85.3 54 84.9 95.3 84.4 73.6 82.9 69.2 49.8 78.5 75.7 47.1 31 44 72.2",
            "DoRA": "0.40 67.9 90.4 70.6 99 90.2 89.6 54.6 83.9 95.5 85.3 75.9 80.8 69.8 50.5 80.9 79.1 47.7 32.5 39.6 72.8",
            "VeRA": "- 61.1 89.1 70.1 99.1 89.1 88.7 53.9 81.7 96.2 84.9 75.5 71.7 57.4 46.6 74.4 66.9 47.3 23.6 30.6 68.8",
            "Adapter": "0.18 69.2 90.1 68 98.8 89.9 82.8 54.3 84 94.9 81.9 75.5 80.9 65.3 48.6 78.3 74.8 48.5 29.9 41.6 71.4",
            "Prefix": "0.16 75.5 90.7 65.4 96.6 86 78.5 46.7 79.5 95.1 80.6 74 69.9 58.2 40.9 69.5 72.4 46.8 23.9 34.4 67.6",
            "tau-DoRA": "0.41 69.4 91.2 71.6 99 90.3 89.6 55.1 84.9 95.5 85.8 76.1 81.9 69.6 52.5 81.0 79.4 47.7 32.8 39.5 73.3",
            "DoRAN": "0.49 70.2 92.4 71.9 99.1 91.3 90.3 55 86.9 96.4 87.4 76.4 84 70 53.2 81.9 79.9 49.2 35.6 42 74.4",
        },
    ),
    "fgvc": PaperTable(
        "Table 2: ViT-B/16 at 224 px, 100 epochs",
        FGVC,
        {
            "Full": "- 87.3 82.7 98.8 89.4 84.5 88.54",
            "LoRA": "0.55 84.6 78.2 98.9 85.1 77.1 84.78",
            "DoRA": "0.57 87.3 80 99.1 87.6 81.9 87.18",
            "Adapter": "0.47 87.1 84.3 98.5 89.8 68.6 85.66",
            "Prefix": "0.42 87.5 82 98 74.2 90.2 86.38",
            "tau-DoRA": "0.59 88.3 83.4 99.2 90.2 82.9 88.8",
            "DoRAN": "0.66 88.5 85.3 99.2 90.8 83.7 89.5",
        },
    ),
    "llama7b": PaperTable(
        "Table 3: LLaMA-7B",
        COMMONSENSE,
        {
            "Prefix": "0.11 64.3 76.8 79.3 42.1 72.1 72.9 54 60.6 65.26",
            "LoRA": "0.25 67.2 79.4 76.6 78.3 78.4 77.1 61.5 74.2 74.09",
            "DoRA": "0.25 67.22 79.98 76.66 80.66 79.72 79.5 61.01 74.8 74.94",
            "Adapter": "0.99 63 79.2 76.3 67.9 75.7 74.5 57.1 72.4 70.76",
            "tau-DoRA": "0.25 69.45 81.39 77.18 83.76 79.56 80.26 64.59 78.6 76.85",
            "DoRAN": "0.26 69.82 81.01 77.89 83.45 79.56 79.76 65.02 79.6 77.01",
        },
    ),
    "llama13b": PaperTable(
        "Table 3: LLaMA-13B",
        COMMONSENSE,
        {
            "Prefix": "0.03 65.3 75.4 72.1 55.2 68.6 79.5 62.9 68 68.38",
            "LoRA": "0.2 71.7 82.4 79.6 90.4 83.6 83.1 68.5 82.1 80.18",
            "DoRA": "0.2 72.2 83.19 80.81 88.92 81.93 82.95 69.37 81 80.05",
            "Adapter": "0.8 71.8 83 79.2 88.1 82.4 82.5 67.3 81.8 79.51",
            "tau-DoRA": "0.2 71.01 84.39 80.96 89.65 83.74 83 67.24 82.2 80.27",
            "DoRAN": "0.21 71.8 84.5 80.6 89.79 83.19 83.29 68.69 84.2 80.76",
        },
    ),
    "llama7b_up_down": PaperTable(
        "Table 5: LLaMA-7B",
        COMMONSENSE,
        {
            "LoRA": "0.7 69.82 83.51 78.66 85.77 74.27 81.69 66.81 77.8 77.29",
            "DoRA": "0.71 68.69 81.66 78.3 84.24 80.51 81.36 65.44 79.2 77.43",
            "DoRAN": "0.72 70.46 82.1 78.81 84.78 81.61 82.28 66.55 80.6 78.4",
        },
    ),
    "llama13b_up_down": PaperTable(
        "Table 5: LLaMA-13B",
        COMMONSENSE,
        {
            "LoRA": "0.57 72.11 83.73 80.5 90.5 83.74 82.11 68.09 82.4 80.4",
            "DoRA": "0.58 72.42 84.98 81.17 91.81 84.61 84.22 69.88 82.8 81.49",
            "DoRAN": "0.58 72.17 85.91 80.19 92.77 85.71 85.82 71.93 84 82.31",
        },
    ),
}
