"""Reading data sets as they are downloaded, in an order that depends only on the seed."""

from .files import StringTable, list_folders, list_images, read_lines, read_text
from .images import read_label_map, read_rgb
from .module import RecipeData

__all__ = [
    "RecipeData",
    "StringTable",
    "list_folders",
    "list_images",
    "read_label_map",
    "read_lines",
    "read_rgb",
    "read_text",
]
