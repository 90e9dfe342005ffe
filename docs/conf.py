"""Sphinx settings."""

import modalnls

project = "modalnls"
version = release = modalnls.__version__
copyright = "2026, the modalnls developers"

extensions = [
    "matplotlib.sphinxext.plot_directive",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.mathjax",
]
exclude_patterns = ["_build"]
html_theme_options = {"page_width": "1100px"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
plot_formats = ["png"]
plot_include_source = True
plot_html_show_formats = plot_html_show_source_link = False
