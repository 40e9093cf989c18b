"""The tools with which the plugin patches other code."""
