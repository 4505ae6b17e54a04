"""From a caller's batch to the calls of a model that it needs. Data only: nothing here runs one."""

from treefold.models.plan._families import TOKEN_TYPES, Family, Image, example_image, family_of
from treefold.models.plan._images import Images, find_distinct, place
from treefold.models.plan._media import check_keywords, no_images
from treefold.models.plan._pieces import Piece, filler
from treefold.models.plan._plan import Plan, folded_plan, padded_plan
from treefold.models.plan._rows import Rows, read_rows

__all__ = [
    "TOKEN_TYPES",
    "Family",
    "Image",
    "Images",
    "Piece",
    "Plan",
    "Rows",
    "check_keywords",
    "example_image",
    "family_of",
    "filler",
    "find_distinct",
    "folded_plan",
    "no_images",
    "padded_plan",
    "place",
    "read_rows",
]
