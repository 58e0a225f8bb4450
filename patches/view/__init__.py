"""Views, and the other places where a program can see how a tensor lies in memory."""
