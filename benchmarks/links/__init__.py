"""What joins the ranks in a benchmark: a shaped link on CPUs, a modelled one, or the machine's own."""
