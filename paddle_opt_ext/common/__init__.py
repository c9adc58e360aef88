"""What every layer uses: the kernels' request, checks of arguments, and the one exception."""
