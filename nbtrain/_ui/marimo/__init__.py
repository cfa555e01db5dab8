"""The panel in marimo, which draws anywidgets but no ipywidgets. One anywidget draws a copy of ours."""
