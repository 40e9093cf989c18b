"""Record a run as a graph of arrays with their exact values, and store it as a trace."""
