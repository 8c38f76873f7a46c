"""The page of `treadle inspect --html`."""

from treadle.reports.html.facts import Facts, Listings, gather
from treadle.reports.html.page import render

__all__ = ["Facts", "Listings", "gather", "render"]
