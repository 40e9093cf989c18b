"""Every way in which the plugin alters other people's code."""
