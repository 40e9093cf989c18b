"""From what a test's runs showed to pytest's reports."""
