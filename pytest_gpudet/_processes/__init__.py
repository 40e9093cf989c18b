"""Fresh processes for tests and programs, forked from a parent that has done the slow imports."""
