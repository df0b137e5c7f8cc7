"""The files that a command needs beside it: a plan's folder, how Python finds it, and moving them all."""
