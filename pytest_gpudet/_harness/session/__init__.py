"""The state that a pytest process keeps from one test to the next."""
