"""What runs in the processes of a program that `gpudet` audits. None of it imports pytest."""
