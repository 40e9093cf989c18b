"""Turn the results of a test's runs into pytest's reports."""
